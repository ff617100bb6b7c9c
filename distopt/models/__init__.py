"""Built-in models, the user's own, and their weights."""

from distopt.models.build import build_model, copy_model
from distopt.models.builtin import MODEL_NAMES
from distopt.models.calls import outputs_of
from distopt.models.history import remember_held_out
from distopt.models.rbm import RBM
from distopt.models.state import load_tensor_state, tensor_state
from distopt.models.weights import load_weights

__all__ = [
    "MODEL_NAMES",
    "RBM",
    "build_model",
    "copy_model",
    "load_tensor_state",
    "load_weights",
    "outputs_of",
    "remember_held_out",
    "tensor_state",
]
