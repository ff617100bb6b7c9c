"""Train neural networks with populations of search agents on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names are imported when first used, so that `distopt --help` does not wait for torch.
_HOMES = {
    "api.train": "fit resume Result",
    "api.saved": "load evaluate predict",
    "api.minimize": "minimize Minimum",
    "algorithms": "Algorithm GA PSO Wolf Elephant Annealing ES LeungGA HGAPSO OPSO PSOBP SACNN "
    "AdaptiveWolf Bat AdaptiveBat Firefly Tabu DE Random Gradient PBT Memetic NodeES",
    "algorithms.base": "Turn",
    "models.rbm": "RBM",
    "comparison.compare": "compare",
    "tune.ask_tell": "AskTell",
    "tune.search": "search",
    "tune.space": "Float Int Choice",
    "errors": "DistoptError InputError RunError",
    "population.handle": "Population",
    "population.rows": "Rows",
    "objectives": "CostMatrix",
    "training.settings": "Refiner",
    "report": "Report",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:
    from distopt.algorithms import *  # noqa: F403
    from distopt.api.minimize import minimize as minimize
    from distopt.api.saved import load as load
    from distopt.api.train import fit as fit
    from distopt.api.train import resume as resume
    from distopt.training.settings import Refiner as Refiner


def __getattr__(name: str) -> Any:
    if name in ("testing", "functions"):
        return import_module(f"distopt.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'distopt' has no attribute {name!r}")
    return getattr(import_module(f"distopt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
