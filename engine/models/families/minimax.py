from engine.models.families import Count, Json
from engine.models.families.mistral import TENSOR_NAMES, MixtralForCausalLM


class MiniMaxM2ForCausalLM(MixtralForCausalLM):
    model_types = ["minimax_m2"]
    default_dtype = "bfloat16"
    unbuilt = {
        "use_qk_norm": (True,), "qk_norm_type": ("per_layer",), "attention_bias": (False,),
        "scoring_func": ("sigmoid",), "use_routing_bias": (True,), "shared_intermediate_size": (0,),
        "sliding_window": (0,),
    }  # fmt: skip
    max_position_embeddings: Count = 196608
    head_dim: Count = 128
    rms_norm_eps: float = 1e-6
    rope_theta: float = 5e6
    rotary_dim: Count | None = None  # in the hub's files
    partial_rotary_factor: float | None = None  # as transformers saves it
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8

    def parts(self) -> Json:
        mixtral = super().parts()
        return mixtral | {
            "experts": mixtral["experts"] | {"sigmoid": True},
            "partial_rotary_factor": self.partial_rotary_factor
            or (self.rotary_dim or self.head_dim) / self.head_dim,
            "qk_norm": True,
            "qk_norm_kind": "layer",
            "tensor_names": [("gate.e_score", "e_score"), *TENSOR_NAMES],
        }
