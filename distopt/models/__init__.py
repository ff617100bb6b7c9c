"""Built-in models, the user's own, and pretrained weights."""

from distopt.models.build import build_model
from distopt.models.builtin import MODEL_NAMES
from distopt.models.weights import load_weights

__all__ = ["MODEL_NAMES", "build_model", "load_weights"]
