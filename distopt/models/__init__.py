"""Built-in models, the user's own, and their weights."""

# ruff: noqa: F401
from distopt.models.build import MODEL_NAMES, build_model, copy_model, outputs_of, trial_outputs
from distopt.models.rbm import RBM
from distopt.models.weights import load_tensor_state, load_weights, remember_held_out, tensor_state

__all__ = ["RBM", "load_weights"]  # for users; the rest is internal
