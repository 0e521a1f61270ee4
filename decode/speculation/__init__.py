"""Speculative decoding: which drafts each stream verifies. See docs/internals/speculation.md."""
