"""What is minimised: losses on a network's outputs, and plain functions."""

from distopt.objectives.losses import NAMES, CostMatrix, Objective, class_report, resolve_objective

__all__ = ["NAMES", "CostMatrix", "Objective", "class_report", "resolve_objective"]
