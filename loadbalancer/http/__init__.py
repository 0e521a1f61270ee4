"""The server, the gate and the routes."""
