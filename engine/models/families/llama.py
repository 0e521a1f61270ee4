from engine.models.families import Count, Family, Json, Natural

LLAMA4_NAMES = [("mlp.gate.", "mlp.router."), ("mlp", "feed_forward"), ("shared_experts", "shared_expert")]


class LlamaForCausalLM(Family):
    model_types = ["llama"]
    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False
    # These two are vLLM's, for models that were converted to Llama's layout.
    bias: bool = False
    qkv_bias: bool | None = None

    def parts(self) -> Json:
        both = self.attention_bias or self.bias
        return {"qkv_bias": both if self.qkv_bias is None else self.qkv_bias, "output_bias": both}


class Llama4ForCausalLM(LlamaForCausalLM):
    model_types = ["llama4_text"]
    windowed_type = "chunked_attention"
    max_position_embeddings: Count = 131072
    head_dim: int = 128
    rms_norm_eps: float = 1e-5
    rope_theta: float = 5e5
    intermediate_size_mlp: Count = 16384
    num_local_experts: Count = 16
    num_experts_per_tok: Count = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Count = 1
    use_qk_norm: bool = True
    no_rope_layers: list[int] = []  # despite its name, 1 for each layer that has RoPE
    no_rope_layer_interval: Count = 4
    attention_chunk_size: Natural = 8192
    attn_temperature_tuning: bool | int = True
    floor_scale: Count = 8192
    attn_scale: float = 0.1

    def parts(self) -> Json:
        has_rope = self.no_rope_layers or [(index + 1) % self.no_rope_layer_interval for index in self.layers]
        if len(has_rope) < len(self.layers):
            raise ValueError("no_rope_layers must have a number for each layer")
        bare, step = [index for index in self.layers if not has_rope[index]], self.interleave_moe_layer_step
        growth = {"layers": bare, "strength": self.attn_scale, "period": self.floor_scale, "shift": 1}
        experts = self.with_fields(
            layers=self.layers[step - 1 :: step] if self.moe_layers is None else self.moe_layers,
            num_experts=self.num_local_experts, moe_intermediate_size=self.intermediate_size,
            n_shared_experts=1, sigmoid=True, ranking_bias=False, weighs_inputs=True, fused_in="columns",
        )  # fmt: skip
        return super().parts() | {
            "intermediate_size": self.intermediate_size_mlp,
            "experts": experts,
            "windows": self.windows(self.attention_chunk_size, set(self.layers) - set(bare)),
            "chunked_windows": True,
            "interleaved_rope": True,
            "unrotated_layers": bare,
            "qk_norm": self.use_qk_norm,
            "qk_norm_kind": "weightless",
            "query_growth": growth if self.attn_temperature_tuning else None,
            "tensor_names": LLAMA4_NAMES,
        }
