"""What is minimised: losses on a network's outputs, and plain functions."""
