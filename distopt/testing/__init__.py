"""Checks that any search algorithm should pass. They need no Ray and no test framework."""

from distopt.testing.checks import CHECKS, check_algorithm

__all__ = ["CHECKS", "check_algorithm"]
