"""Learns from config.json alone whether and how a module of transformers can be served."""
