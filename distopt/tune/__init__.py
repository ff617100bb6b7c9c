"""`search`: hyperparameters and architectures, by ask and tell over a pool of actors."""
