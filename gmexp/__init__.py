"""Exponential-family graphical models: networkx in, compiled message passing out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _pickles  # noqa: F401

if TYPE_CHECKING:
    from . import arrays, formats, plugin, priors
    from . import errors as errors
    from ._api import chain, compile, families, load, methods
    from ._base.errors import (
        ConvergenceWarning,
        DataError,
        GmexpError,
        ImpossibleEvidenceError,
        ModelError,
        NotFittedError,
        TooLargeError,
        UnsupportedError,
    )
    from ._equivalence import equivalence_class, structural_distance
    from ._learning import learn_structure
    from ._strengths import edge_strengths
    from .inference.posterior import Posterior
    from .structure.cliques import CliqueTable

__version__ = "0.1.0"
__all__ = [
    "CliqueTable",
    "ConvergenceWarning",
    "DataError",
    "GmexpError",
    "ImpossibleEvidenceError",
    "ModelError",
    "NotFittedError",
    "Posterior",
    "TooLargeError",
    "UnsupportedError",
    "arrays",
    "chain",
    "compile",
    "edge_strengths",
    "equivalence_class",
    "families",
    "formats",
    "learn_structure",
    "load",
    "methods",
    "plugin",
    "priors",
    "structural_distance",
]

# Names are imported on first use, so that the command line starts before NumPy has loaded.
_SUBMODULES = ("arrays", "errors", "formats", "kernels", "likelihoods", "plugin", "priors")
_HOMES = {
    **{name: "._base.errors" for name in __all__ if name.endswith(("Error", "Warning"))},
    **dict.fromkeys(["chain", "compile", "families", "load", "methods"], "._api"),
    **dict.fromkeys(["equivalence_class", "structural_distance"], "._equivalence"),
    "learn_structure": "._learning",
    "edge_strengths": "._strengths",
    "CliqueTable": ".structure.cliques",
    "Posterior": ".inference.posterior",
}

if not TYPE_CHECKING:  # a type checker would otherwise accept any name

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'gmexp' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
