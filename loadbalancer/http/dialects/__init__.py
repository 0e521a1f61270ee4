"""One module for each API that generates text."""
