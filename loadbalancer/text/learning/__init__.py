"""Finds out how a model writes, and how its template takes a chat."""
