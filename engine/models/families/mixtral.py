from engine.models.families import Count, Family, Json

TENSOR_NAMES = [("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")]


class MixtralForCausalLM(Family):
    model_types = ["mixtral"]
    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: int = 0
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def parts(self) -> Json:
        sizes = {"num_experts": self.num_local_experts, "moe_intermediate_size": self.intermediate_size}
        experts = self.with_fields(layers=self.layers, norm_topk_prob=True, **sizes)
        windows = self.windows(self.sliding_window)
        return {"experts": experts, "windows": windows, "tensor_names": TENSOR_NAMES}
