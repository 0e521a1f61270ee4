"""What this machine gives a process: cores, memory and addresses."""
