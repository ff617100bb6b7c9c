"""Gradient steps for every agent, where it lives."""


class Practice:
    pass
