from engine.models.families import Count, Family, Json, Natural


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
