from engine.models.families import Count, Family, Json, Natural


class Qwen2ForCausalLM(Family):
    model_types = ["qwen2"]
    max_position_embeddings: Count = 32768
    qk_norm: bool = False  # vLLM's
    use_sliding_window: bool = False
    sliding_window: int = 4096
    max_window_layers: Natural = 28

    def parts(self) -> Json:
        window = self.sliding_window if self.use_sliding_window else 0
        return {"qkv_bias": True, "windows": self.windows(window, self.max_window_layers)}
