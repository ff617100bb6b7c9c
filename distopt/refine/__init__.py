"""The gradient refiner: its settings, its optimisers, and its training loop."""
