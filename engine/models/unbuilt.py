"""Settings that change a model's arithmetic in transformers, vLLM or SGLang, and that the decoder lacks.

Each is listed with the values, besides null, that mean that it is off. Any other value is refused by name.
A family that has one of MODEL's settings among its fields obeys it, and is spared the refusal.
"""

from typing import Any

Unbuilt = dict[str, tuple[object, ...]]
EMPTY: tuple[object, ...] = ({}, [])
OFF, ONE = (0,), (1,)  # False equals 0

MODEL: Unbuilt = {
    # Which keys a query sees.
    "sliding_window": OFF,
    "is_causal": (True,),
    "use_bidirectional_attention": OFF,
    "is_encoder_decoder": OFF,
    "attention_chunk_size": OFF,
    "dual_chunk_attention_config": EMPTY,
    "sparse_attention_config": EMPTY,
    "index_topk": OFF,
    "rswa_window": OFF,
    "kv_sharing_modes": EMPTY,
    "num_kv_shared_layers": OFF,
    # Positions.
    "partial_rotary_factor": ONE,
    "rope_interleaved": OFF,
    "rope_is_neox_style": (True,),
    "mla_nope": OFF,
    "use_mla_nope": OFF,
    "no_rope_layers": EMPTY,
    "alibi": OFF,
    "position_embedding_type": ("rope", "rotary"),
    "position_encoding_type": ("rope", "rotary"),
    "llama_4_scaling": EMPTY,
    # Factors and caps.
    "attention_multiplier": (),
    "query_pre_attn_scalar": (),
    "embedding_multiplier": ONE,
    "residual_multiplier": ONE,
    "logits_scaling": ONE,
    "attn_logit_softcapping": OFF,
    "final_logit_softcapping": OFF,
    "clip_qkv": OFF,
    "swiglu_limit": OFF,
    # Layers.
    "hidden_act": ("silu", "swish"),
    "ada_rms_norm_t_cond": OFF,
    "shared_expert_intermediate_size": OFF,
    "num_hash_layers": OFF,
    "num_loops": ONE,
    "loop_num": ONE,
    # Settings or weights that would replace those that are read.
    "per_layer_config": EMPTY,
    "block_configs": EMPTY,
    "text_config": EMPTY,
    "language_config": EMPTY,
    "thinker_config": EMPTY,
    "quantization": EMPTY,
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
# In rope_scaling or rope_parameters.
ROPE: Unbuilt = {
    "partial_rotary_factor": ONE,
    "rope_dim": OFF,
    "use_fope": OFF,
    "video_rope": OFF,
    "apply_yarn_scaling": (True,),
    "apply_scale": (True,),
    "llama_4_scaling_beta": OFF,
}
# In quantization_config or hf_quant_config.json.
QUANTIZATION: Unbuilt = {
    "transform_config": EMPTY,
    "store_dtype": ("fp8",),
    "moe_quant_algo": ("FP8",),
}


def refuse(raw: dict[str, Any], unbuilt: Unbuilt) -> None:
    for name, allowed in unbuilt.items():
        if (value := raw.get(name)) is not None and value not in allowed:
            built = f"only {allowed[0]!r} is" if allowed and allowed[0] else "it would change the answers"
            raise ValueError(f"{name} = {repr(value)[:80]} is not supported; {built}")
