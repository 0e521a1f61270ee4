"""A worker's decisions: sequences, queues and steps. No I/O, clock or tensors."""
