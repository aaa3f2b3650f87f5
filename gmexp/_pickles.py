"""The modules that pickles of the first release name, and that have since moved.

`pickle` imports each class by its path. This finder comes after Python's own, and makes such a
module when it is asked for. A class that has gained a field supplies it, as for a `.gmexp` file.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Dropped:
    """A factorisation, which `Posterior` makes again."""

    def __setstate__(self, state: Any) -> None:
        pass


class Posterior:
    """A GP's posterior. Only the prior and the training rows are kept, as in a `.gmexp` file."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from gmexp.learning.latent.evidence import condition

        found: Any = condition(state["process"], state["data"], state.get("alpha"))
        self.__class__, self.__dict__ = type(found), vars(found)


# Under `gmexp`: the old module, its classes, and their home today. A colon gives them a new name.
MOVED = {
    "_core.attributes": ("Vocabulary", "_core.features.attributes"),
    "_matrices": ("Cholesky", "_pickles:Dropped"),
    "inference.layouts": ("Plans", "inference.chains.examples"),
    "learning.baum_welch": ("Parameters", "learning.chains.markov:Markov"),
    "learning.conditional": ("Blocks", "learning.chains.field"),
    "learning.curvature": ("DenseCurvature InducingCurvature SoftmaxCurvature", "_pickles:Dropped"),
    "learning.emissions": (
        "Counts DiagonalNormal FullNormal Natural Symbols",
        "learning.chains.emissions",
    ),
    "learning.expansion": ("Expansion InducingExpansion", "_pickles:Dropped"),
    "learning.kernel_regression": ("ExactRegression InducingRegression", "_pickles:Posterior"),
    "learning.laplace": ("Laplace", "_pickles:Posterior"),
    "learning.process": ("Process TrainingRows", "learning.latent.process"),
    "learning.report": ("FitReport", "optimize.report"),
    "learning.scoring": ("Function", "potentials.scoring"),
    "structure.labels": ("Labels", "data.labels"),
    "structure.observations": ("Observations", "learning.chains.observations"),
    "structure.tokens": ("FeatureReader", "data.tokens"),
}


class MovedModules:
    """The finder and the loader of the modules in `MOVED`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader) if package == "gmexp" and rest in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names, home = MOVED[module.__name__.removeprefix("gmexp.")]
        path, _, renamed = home.partition(":")
        for name in names.split():
            setattr(module, name, getattr(import_module(f"gmexp.{path}"), renamed or name))


sys.meta_path.append(MovedModules())
