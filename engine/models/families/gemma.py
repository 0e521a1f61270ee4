import msgspec

from engine.models.families import Count, Family, Json
from engine.models.unbuilt import refuse

GELU = ("gelu_pytorch_tanh",)
TENSOR_NAMES = [
    ("post_attention_layernorm", "pre_feedforward_layernorm"),
    ("attention_output_norm", "post_attention_layernorm"),
    ("mlp_output_norm", "post_feedforward_layernorm"),
]


class Gemma2ForCausalLM(Family):
    model_types = ["gemma2"]
    unbuilt = {"hidden_act": GELU, "hidden_activation": GELU}
    # The hub's nested configs leave out whatever is at its default.
    vocab_size: Count = 256000
    num_attention_heads: Count = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: float = 256.0
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 2
    attn_logit_softcapping: float = 50.0
    final_logit_softcapping: float = 30.0

    def parts(self) -> Json:
        windowed = [index for index in self.layers if (index + 1) % self.sliding_window_pattern]
        return {
            "windows": self.windows(self.sliding_window, windowed),
            "activation": {"type": "gelu"},
            "embedding_scale": self.hidden_size**0.5,
            "norm_offset": 1.0,
            "output_norms": True,
            "overflows_float16": True,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "tensor_names": TENSOR_NAMES,
        }


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    model_types = ["gemma3_text"]
    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    sliding_window_pattern: Count = 6
    attn_logit_softcapping: float = 0.0
    final_logit_softcapping: float = 0.0

    @classmethod
    def as_published(cls, raw: Json) -> Json:
        """transformers 5 saves a RoPE for each type of layer."""
        by_type = msgspec.convert(raw.get("rope_parameters", {}), dict[str, Json | None])
        local = by_type.get("sliding_attention") or {}
        refuse(local, {"rope_type": ("default",), "type": ("default",), "partial_rotary_factor": (1,)})
        theta = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
        return raw | theta | {"rope_parameters": by_type.get("full_attention")}

    def parts(self) -> Json:
        return super().parts() | {"qk_norm": True, "window_rope_theta": self.rope_local_base_freq}
