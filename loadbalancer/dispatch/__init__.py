"""A request's attempts on workers. No I/O."""
