"""The ranks of a worker, and the collectives between them."""
