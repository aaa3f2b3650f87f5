"""Finding the states of variables that declare none."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from numbers import Real
from typing import Any

import networkx as nx
import pandas as pd

from gmexp._base.errors import listing, warn
from gmexp._base.types import Label
from gmexp.data.frames import Frame
from gmexp.data.labels import Labels
from gmexp.data.shards import Shards

States = Mapping[Label, Sequence[Label]]

BIN_IT = "bin it with the node attribute `bins` or pd.qcut, or use a Gaussian family"


def undeclared_labels(graph: nx.Graph, real: Collection[Label], frames: Shards) -> list[Label]:
    """The nodes that declare no states, but for the `real` ones whose columns hold numbers."""
    unknown = [v for v, states in graph.nodes(data="states") if states is None]
    numbers = set(unknown).intersection(real)
    numbers -= set().union(*frames.gather(Frame.of_labels, numbers)) if numbers else set()
    return [v for v in unknown if v not in numbers]


def discover_states(
    frames: Shards, variables: Sequence[Label], own: States, in_prior: States
) -> tuple[dict[Label, list[Label]], list[Label]]:
    """Return each variable's states, and the variables whose columns look like measurements.

    The states of the last fit (`own`) and of the prior are kept too, unless the data renames them.
    """
    n_rows, states, measured = sum(frames.gather(len)), {}, []
    parts = zip(*frames.gather(Frame.distinct_values, variables), strict=True)
    for variable, values in zip(variables, parts, strict=True):
        column = pd.concat([part for part in values if len(part)] or values)
        known = [list(source[variable]) for source in (own, in_prior) if variable in source]
        categorical = isinstance(column.dtype, pd.CategoricalDtype)
        if known and not categorical and column.isna().all():
            found = known[0]
        else:
            found = list(Labels.discover(column, repr(variable)).values)
        if not categorical and are_measurements(found, n_rows):
            measured.append(variable)
        for old in known:
            # Wholly new labels replace the old, unless a posterior is being carried on.
            carried = variable in in_prior and (variable in own or len(old) != len(found))
            if carried or not set(old).isdisjoint(found):
                found = _merged(old, found, sort=not categorical)
        states[variable] = found
    return states, measured


def warn_of_measurements(measured: Sequence[Label], states: States) -> None:
    """Warn if any variable has a state for each of its measurements."""
    if measured:
        warn(
            f"the values of {listing(measured)} look like measurements, and each became a "
            f"state ({len(states[measured[0]]):,} for {measured[0]!r}); {BIN_IT}, "
            "or declare the `states` if that is what you mean",
            UserWarning,
        )


def _merged(old: list[Any], new: list[Any], sort: bool) -> list[Any]:
    both = list(dict.fromkeys(old + new))
    if len(both) == len(new):
        return new
    if sort and len(both) > len(old):
        with suppress(TypeError):
            return sorted(both)
    return both


def are_measurements(states: Sequence[Any], n_rows: int) -> bool:
    """Many fractions, or numbers or times that seldom repeat. Ratings such as 3.5 are neither."""
    count = len(states)
    if count < 10 or not all(isinstance(state, Real | date | timedelta) for state in states):
        return False
    if any(isinstance(state, float) and not state.is_integer() for state in states):
        return count > 25 or count > 0.9 * n_rows
    return count > max(50, n_rows / 2)
