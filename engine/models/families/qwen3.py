from engine.models.families import Json
from engine.models.families.qwen2 import Qwen2ForCausalLM


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    model_types = ["qwen3"]
    head_dim: int = 128
    attention_bias: bool = False

    def parts(self) -> Json:
        bias = self.attention_bias
        return super().parts() | {"qk_norm": True, "qkv_bias": bias, "output_bias": bias}
