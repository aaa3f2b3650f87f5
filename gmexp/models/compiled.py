"""From a family's factors to the fastest model that can run them."""

from typing import Any

import networkx as nx

from gmexp.potentials.form import INTERVENTIONS

from .auxiliary import AuxiliaryModel
from .discrete import DiscreteModel
from .gaussian import GaussianModel
from .joint import JointModel
from .protocol import ModelFamily
from .rowwise import RowModel


def compile_model(family: ModelFamily, graph: nx.Graph) -> JointModel:
    """The general model works row by row. One set of tables, or one Gaussian, is a shortcut."""
    model: Any = (GaussianModel if family.real else DiscreteModel)(family, graph)
    if INTERVENTIONS in graph.graph or model._needs_rows():
        model = RowModel(family, graph)
    elif isinstance(model, DiscreteModel) and model._has_auxiliaries():
        model = AuxiliaryModel(family, graph)
    model._check()
    return model
