"""What the dialects share: options in, and pieces of text out."""
