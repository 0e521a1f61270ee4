from engine.models.families import Count, Family, Json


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
