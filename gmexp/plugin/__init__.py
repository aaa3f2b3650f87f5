"""What the author of a model family imports. Built-in families use nothing else."""

from pathlib import Path

from gmexp._base.checks import check_count, generator
from gmexp._base.errors import warn
from gmexp._base.memory import check_memory
from gmexp._base.registry import register
from gmexp._base.threads import limit_threads
from gmexp.data.alignment import aligned
from gmexp.data.cells import read_cells
from gmexp.data.labels import Labels
from gmexp.data.times import count_time
from gmexp.inference.engine import Solution
from gmexp.inference.gaussian.engine import GaussianEngine, GaussianSolution
from gmexp.inference.methods import switched
from gmexp.inference.tables.engine import TableEngine
from gmexp.optimize.descent import minimize
from gmexp.optimize.em import expectation_maximization
from gmexp.optimize.report import FitReport
from gmexp.potentials.design import as_table
from gmexp.structure.factors import (
    Auxiliary,
    Block,
    Expansion,
    Factor,
    Features,
    Fixed,
    LinearGaussian,
    Table,
)

from .family import Family, save

__all__ = [
    "Auxiliary",
    "Block",
    "Expansion",
    "Factor",
    "Family",
    "Features",
    "FitReport",
    "Fixed",
    "GaussianEngine",
    "GaussianSolution",
    "Labels",
    "LinearGaussian",
    "Solution",
    "Table",
    "TableEngine",
    "aligned",
    "as_table",
    "check_count",
    "check_memory",
    "count_time",
    "expectation_maximization",
    "generator",
    "get_include",
    "limit_threads",
    "minimize",
    "read_cells",
    "register",
    "save",
    "switched",
    "warn",
]


def get_include() -> str:
    """The folder that a C compiler needs, to build a module that cimports `gmexp._core.simd`."""
    return str(Path(__file__).parent.with_name("_core"))
