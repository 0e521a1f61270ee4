"""`make bench-gpu`: what a worker reaches on this card, as shares of the card's own limits."""
