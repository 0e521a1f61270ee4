"""Starts, watches and ends load balancers and workers."""
