"""A network as a search problem: its layers, its blocks, and the best model so far."""
