"""`kvbaton bench`."""
