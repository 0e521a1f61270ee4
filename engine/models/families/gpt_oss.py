from engine.models.families import Count, Family, Json


class GptOssForCausalLM(Family):
    model_types = ["gpt_oss"]
    default_dtype = "bfloat16"
    default_rope = {
        "type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }
    max_position_embeddings: Count = 131072
    head_dim: int = 64
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    attention_bias: bool = True
    sliding_window: int = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def parts(self) -> Json:
        experts = self.with_fields(
            layers=self.layers, num_experts=self.num_local_experts, norm_topk_prob=True,
            moe_intermediate_size=self.intermediate_size, biased=True, fused_in="alternate columns",
        )  # fmt: skip
        return {
            "experts": experts,
            "activation": self.with_fields(type="clamped_swiglu"),
            "windows": self.windows(self.sliding_window, self.layers[::2]),
            "attention_sinks": True,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "tensor_names": [("mlp.gate.", "mlp.router.")],
        }
