"""Turning the pandas tables in a family's blocks into arrays, in the order of the states."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import pandas as pd

from gmexp._base.checks import as_numbers
from gmexp._base.errors import warn
from gmexp._base.types import Floats, Label, Scope
from gmexp.data.alignment import aligned
from gmexp.data.states.tables import arranged, axes_of, has_labels
from gmexp.structure.factors import Block, Table

PANDAS = (pd.Series, pd.DataFrame)


class LabelledBlocks:
    """Arranges the tables of one model. One whose labels do not fit goes by position, and warns."""

    def __init__(self, states: Mapping[Label, Sequence[Label]]) -> None:
        self.states = states
        self.columns: dict[Label, pd.Index] = {}  # of the features that label a block's weights
        self.tables: dict[tuple[int, bytes], Floats] = {}

    def values(self, block: Block, scope: Scope, given: Any) -> Any:
        """Return features or fixed log-potentials. Scopes that arrange them alike share one."""
        states, axes = [self.states[v] for v in scope], scope
        if given.ndim == 2 and (given.size != prod(map(len, states)) or len(scope) == 1):
            columns = self.columns.setdefault(block.name, given.columns)
            states, axes = [*states, list(columns)], (*scope, object())
        table = by_label(given, states, axes, repr(block.name))
        return self.tables.setdefault((id(given), table.tobytes()), table)

    def weights(self, block: Block, scope: Scope, given: Any) -> Any:
        """Return a block's weights: a table's by its states, and features' by their columns."""
        if isinstance(block.potential, Table):
            return by_label(given, [self.states[v] for v in scope], scope, repr(block.name))
        return aligned(given, self.columns.get(block.name), f"the weights of {block.name!r}")


def by_label(
    given: Any, states: Sequence[Sequence[Label]], variables: Sequence[Label], name: str
) -> Floats:
    """Return a pandas table in the order of `states`; or by position, warning of other labels."""
    numbers = as_numbers(given, name)
    table = arranged(numbers, axes_of(given), states, variables)
    if table is None and has_labels(given):
        warn(
            f"the labels of {name} are not the states of its variables, so it is read "
            "by position; relabel it, or pass its to_numpy() if that is what you mean",
            UserWarning,
        )
    return numbers if table is None else table
