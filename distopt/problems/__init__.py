"""What is scored: a network or a plain function."""
