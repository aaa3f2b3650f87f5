"""A model's variables: between the user's names and labels, and the engine's integers."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from gmexp._base.caching import cached_property
from gmexp._base.errors import DataError, listing
from gmexp._base.segments import starts_of
from gmexp._base.types import Codes, Floats, Label
from gmexp.data.cells import read_cells
from gmexp.data.frames import Frame, frame_of
from gmexp.data.labels import Labels
from gmexp.data.rows import Rows

from .bins import NodeLabels


class Variables:
    """Discrete variables in order, each with its states.

    An engine may have `n_auxiliary` more after them, which are never observed or reported.
    """

    def __init__(
        self,
        labels: Mapping[Label, Labels],
        n_auxiliary: int = 0,
        positions: dict[Label, int] | None = None,
    ) -> None:
        """`positions` numbers the variables, if the caller has that."""
        self.by_name, self.names, self.n_auxiliary = labels, list(labels), n_auxiliary
        self.positions = positions or {name: position for position, name in enumerate(labels)}
        states = labels.states if isinstance(labels, NodeLabels) else labels
        self.cards = np.fromiter(map(len, states.values()), np.int64)
        self.starts = starts_of(self.cards)

    @cached_property
    def labels(self) -> list[Labels]:
        return list(self.by_name.values())

    def labels_at(self, position: int) -> Labels:
        """`labels[position]`, without making those of the other variables."""
        return self.by_name[self.names[position]]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each variable's states lie among all of them."""
        return [slice(*ends) for ends in pairwise(self.starts.tolist())]

    def evidence(self, values: Any, name: str = "evidence") -> Codes:
        """The observed state of each variable, or -1."""
        codes = np.full(len(self.names) + self.n_auxiliary, -1, np.int32)
        for variable, value in by_variable(values, name):
            position = position_of(variable, self.positions)
            codes[position] = self.labels_at(position).code(value)
        return codes

    def soft_evidence(self, likelihood: Any) -> dict[int, Floats]:
        """Log weights by position, from weights in the states' order or by their labels."""
        found = {}
        for variable, given in by_variable(likelihood, "likelihood"):
            position = position_of(variable, self.positions)
            labels, weights = self.labels_at(position), given
            if hasattr(given, "items"):
                by_code = {labels.code(state): weight for state, weight in given.items()}
                weights = [by_code.get(code, np.nan) for code in range(len(labels))]
            try:
                weights = read_cells(weights, lambda *_: TypeError()).astype(np.float64)
            except TypeError:
                weights = np.zeros(0)
            if weights.shape != (len(labels),) or not 0 <= weights.min() <= weights.max() < np.inf:
                raise DataError(
                    f"the likelihood of {variable!r} is {given!r}; it needs a finite weight, zero "
                    f"or more, for each of {listing(labels.values)}"
                )
            with np.errstate(divide="ignore"):
                found[position] = np.log(weights)
        return found

    def rows(self, frame: Frame) -> Rows:
        columns = [
            labels.match(frame.columns[name], frame.place) if name in frame.columns else None
            for name, labels in zip(self.names, self.labels, strict=True)
        ]
        return Rows(
            columns + [None] * self.n_auxiliary, len(frame), frame.weights, self.names, frame.index
        )

    def assignment(self, codes: Codes) -> dict[Label, Label]:
        """The states of the variables that have one."""
        pairs = zip(self.names, self.labels, codes[: len(self.names)].tolist(), strict=True)
        return {name: labels.values[code] for name, labels, code in pairs if code >= 0}

    def in_words(self, codes: Codes, soft: Mapping[int, Floats]) -> str:
        """Evidence, as an error cites it."""
        given = [f"{v!r} = {state!r}" for v, state in self.assignment(codes).items()]
        given += [f"the likelihood of {self.names[position]!r}" for position in soft]
        return ", ".join(given[:40] + ["..."] * (len(given) > 40))

    def frame(self, codes: Codes) -> pd.DataFrame:
        """From states by position, variables by rows."""
        columns = [labels.decode(row) for labels, row in zip(self.labels, codes, strict=False)]
        return frame_of(self.names, columns, pd.RangeIndex(codes.shape[1]))


def position_of(variable: Label, positions: Mapping[Label, int]) -> int:
    try:
        return positions[variable]
    except (KeyError, TypeError):
        raise DataError(
            f"the model has no variable {variable!r}; its variables are {listing(positions)}"
        ) from None


def by_variable(values: Any, name: str) -> Any:
    """The items of evidence, an intervention or the like. A row of a frame will do."""
    if values is not None and not hasattr(values, "items"):
        raise DataError(f"{name} must be a dict from variable to value, not {values!r}")
    return () if values is None else values.items()
