"""Between text and tokens: templates, grammars, stop strings, tool calls and reasoning."""
