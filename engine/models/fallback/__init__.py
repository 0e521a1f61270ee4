"""Runs a module of transformers over our KV pool, for an architecture that the decoder lacks."""
