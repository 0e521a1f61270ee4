"""The parts that the decoder is assembled from."""
