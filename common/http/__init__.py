"""The HTTP server that load balancers and workers both run."""
