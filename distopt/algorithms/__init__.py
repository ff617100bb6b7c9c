"""The search algorithms, and their names."""

from typing import Any

from distopt.algorithms.adaptive_wolf import AdaptiveWolf
from distopt.algorithms.annealing import Annealing
from distopt.algorithms.base import Algorithm
from distopt.algorithms.bat import AdaptiveBat, Bat
from distopt.algorithms.controls import Gradient, Random
from distopt.algorithms.de import DE
from distopt.algorithms.elephant import Elephant
from distopt.algorithms.es import ES
from distopt.algorithms.firefly import Firefly
from distopt.algorithms.ga import GA
from distopt.algorithms.hgapso import HGAPSO
from distopt.algorithms.leung import LeungGA
from distopt.algorithms.memetic import Memetic
from distopt.algorithms.node_es import NodeES
from distopt.algorithms.opso import OPSO
from distopt.algorithms.pbt import PBT
from distopt.algorithms.pso import PSO
from distopt.algorithms.psobp import PSOBP
from distopt.algorithms.sacnn import SACNN
from distopt.algorithms.tabu import Tabu
from distopt.algorithms.wolf import Wolf
from distopt.errors import InputError
from distopt.names import import_reference, is_reference, unknown

ALGORITHMS: dict[str, type[Algorithm]] = {
    kind.name: kind
    for kind in (
        *(GA, PSO, Wolf, Elephant, Annealing, LeungGA, HGAPSO, OPSO, AdaptiveWolf, Bat),
        *(AdaptiveBat, Firefly, Tabu, ES, DE, Random, PSOBP, SACNN, PBT, Memetic, Gradient),
        NodeES,
    )
}


def find_algorithm(name: Any) -> type[Algorithm]:
    """The class for a built-in name or `module:Class`."""
    if isinstance(name, str) and not is_reference(name):
        if name not in ALGORITHMS:
            raise unknown("algorithm", name, ALGORITHMS)
        return ALGORITHMS[name]
    kind = import_reference(name) if isinstance(name, str) else name
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise InputError(f"An algorithm is a name or a distopt.Algorithm, not {name!r:.60}.")
    return kind


def make_algorithm(spec: Any) -> Algorithm:
    """An algorithm from a name, a class, an instance, or a table of settings with a `name`."""
    if isinstance(spec, Algorithm):
        return spec
    settings = dict(spec) if isinstance(spec, dict) else {"name": spec}
    return find_algorithm(settings.pop("name", PSO.name))(**settings)
