"""What this machine gives a process: cores, memory, addresses and sockets."""
