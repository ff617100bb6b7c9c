"""A run: the coordinator's generations, and the driver that checkpoints and records them."""
