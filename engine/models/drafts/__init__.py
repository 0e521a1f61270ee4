"""The models that draft tokens for speculative decoding."""
