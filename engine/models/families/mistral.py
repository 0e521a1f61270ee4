from engine.models.families import Count, Family, Json
from engine.models.families.llama import LlamaForCausalLM

TENSOR_NAMES = [("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")]


class MistralForCausalLM(LlamaForCausalLM):
    model_types = ["mistral", "ministral"]
    max_position_embeddings: Count = 131072
    sliding_window: int = 4096

    def parts(self) -> Json:
        return super().parts() | {"windows": self.windows(self.sliding_window)}


class Ministral3ForCausalLM(MistralForCausalLM):
    model_types = ["ministral3"]
    default_rope = {
        "type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    }  # fmt: skip
    max_position_embeddings: Count = 262144
    head_dim: int = 128
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: int = 0
    llama_4_scaling_beta: float = 0.0
    original_max_position_embeddings: Count = 16384

    def parts(self) -> Json:
        growth = {"strength": self.llama_4_scaling_beta, "period": self.original_max_position_embeddings}
        return super().parts() | {"query_growth": growth | {"layers": self.layers}}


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
