"""The kernel set for CUDA."""
