"""The transfer benchmark. kvbaton/bench/transfer.py is its command."""
