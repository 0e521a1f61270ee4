"""Which workers serve a request, and in which role each works. No I/O."""
