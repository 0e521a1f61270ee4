"""`kvbaton bench serve`: the latency, throughput and goodput of an OpenAI-compatible server."""
