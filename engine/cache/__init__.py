"""The KV cache: its layout, its size, and who owns each page. No tensors."""
