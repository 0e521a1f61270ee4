from engine.models.families import Count, Family, Json, Natural


class Qwen2ForCausalLM(Family):
    model_types = ["qwen2"]
    max_position_embeddings: Count = 32768
    qk_norm: bool = False  # vLLM's
    use_sliding_window: bool = False
    sliding_window: int = 4096
    max_window_layers: Natural = 28

    def parts(self) -> Json:
        window = self.sliding_window if self.use_sliding_window else 0
        return {"qkv_bias": True, "windows": self.windows(window, self.layers[self.max_window_layers :])}


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    model_types = ["qwen3"]
    head_dim: int = 128
    attention_bias: bool = False

    def parts(self) -> Json:
        bias = self.attention_bias
        return super().parts() | {"qk_norm": True, "qkv_bias": bias, "output_bias": bias}


class Qwen2MoeForCausalLM(Qwen2ForCausalLM):
    model_types = ["qwen2_moe"]
    qkv_bias: bool = True
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    shared_expert_intermediate_size: Natural = 5632
    norm_topk_prob: bool = False
    decoder_sparse_step: Natural = 1
    mlp_only_layers: tuple[int, ...] = ()

    def parts(self) -> Json:
        step, window = self.decoder_sparse_step or 1, self.sliding_window if self.use_sliding_window else 0
        sparse = [index for index in self.layers[step - 1 :: step] if index not in self.mlp_only_layers]
        return {
            "experts": self.with_fields(
                layers=sparse, gated_shared_size=self.shared_expert_intermediate_size
            ),
            "windows": self.windows(window, self.layers[: self.max_window_layers : 2]),
            "tensor_names": [("shared_experts", "shared_expert")],
        }


class Qwen3MoeForCausalLM(Family):
    model_types = ["qwen3_moe"]
    max_position_embeddings: Count = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int = 4096
    num_experts: Count | None = None  # in the hub's files
    num_local_experts: Count = 128  # as transformers saves it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Natural = 1
    mlp_only_layers: tuple[int, ...] = ()

    def parts(self) -> Json:
        step, window = self.decoder_sparse_step or 1, self.sliding_window if self.use_sliding_window else 0
        sparse = [index for index in self.layers[step - 1 :: step] if index not in self.mlp_only_layers]
        experts = self.with_fields(layers=sparse, num_experts=self.num_experts or self.num_local_experts)
        biases = {"qkv_bias": self.attention_bias, "output_bias": self.attention_bias}
        return biases | {"experts": experts, "windows": self.windows(window), "qk_norm": True}
