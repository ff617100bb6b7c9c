"""The errors that distopt raises."""


class DistoptError(Exception):
    """Base of every error that carries a message written for the user."""


class InputError(DistoptError, ValueError):
    """A setting, file, model or data set cannot be used. The command line exits with 2."""


class RunError(DistoptError, RuntimeError):
    """A run started and could not go on. The command line exits with 1."""
