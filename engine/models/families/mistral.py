from engine.models.families import Count, Json
from engine.models.families.llama import LlamaForCausalLM


class MistralForCausalLM(LlamaForCausalLM):
    model_types = ["mistral", "ministral"]
    max_position_embeddings: Count = 131072
    sliding_window: int = 4096

    def parts(self) -> Json:
        return super().parts() | {"windows": self.windows(self.sliding_window)}
