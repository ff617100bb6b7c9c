"""Train neural networks with populations of search agents on Ray."""
