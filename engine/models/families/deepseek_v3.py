from engine.models.families import Count, Json, Natural
from engine.models.families.deepseek_v2 import DeepseekV2ForCausalLM


class DeepseekV3ForCausalLM(DeepseekV2ForCausalLM):
    model_types = ["deepseek_v3", "kimi_k2"]
    unbuilt = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
    max_position_embeddings: Count = 4096
    first_k_dense_replace: Natural = 3
    n_shared_experts: Natural = 1
    routed_scaling_factor: float = 2.5
    n_group: int = 8
    topk_group: int = 4
    norm_topk_prob: bool = True
    num_nextn_predict_layers: Natural | None = None  # in the hub's files
    num_mtp_layers: Natural = 1  # as transformers saves it

    def parts(self) -> Json:
        published = self.num_nextn_predict_layers
        drafting = self.num_mtp_layers if published is None else published
        return super().parts() | {"num_nextn_predict_layers": drafting, "mlp_bias": False}

    def routing(self) -> Json:
        return {"sigmoid": True}
