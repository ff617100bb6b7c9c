"""What is minimised: losses on a network's outputs, and plain functions."""

from distopt.objectives.losses import resolve_objective
from distopt.objectives.measures import NAMES, CostMatrix, Objective, class_report

__all__ = ["NAMES", "CostMatrix", "Objective", "class_report", "resolve_objective"]
