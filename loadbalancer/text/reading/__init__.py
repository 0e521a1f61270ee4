"""Reads calls and their values from text that is still arriving."""
