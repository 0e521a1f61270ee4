"""The shell: a worker's event loop, HTTP routes, peers and ranks. It decides nothing."""
