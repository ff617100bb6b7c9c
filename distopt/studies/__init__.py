"""Many runs with one question: searches over hyperparameters, and comparisons of algorithms."""
