"""From a model's files to one rank's weights."""
