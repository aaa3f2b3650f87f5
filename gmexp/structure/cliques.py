"""The compiled structure of a model: which variables meet in which table."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gmexp._base.caching import cached_property
from gmexp._base.errors import ModelError, TooLargeError
from gmexp._base.memory import MOST_AXES, check_table
from gmexp._base.segments import frozen, starts_of
from gmexp._base.types import Codes, Floats, Offsets
from gmexp._core.tables.scopes import measure

MAX_ENTRIES = 2**30  # in all tables together: 8 GiB
Plan = TypeVar("Plan")


class CliqueTable:
    """A model's cliques, as immutable flat arrays. Variable `v`, from 0, has `cards[v]` states.

    Clique `c` is over `members[starts[c]:starts[c + 1]]`. Its table, in C order, is number
    `ties[c]`, and table `t` is `theta[bounds[t]:bounds[t + 1]]`. Tied cliques share a table.
    """

    def __init__(
        self, cards: ArrayLike, starts: ArrayLike, members: ArrayLike, ties: ArrayLike | None = None
    ) -> None:
        self.cards: Codes = frozen(cards, np.int32)
        self.starts: Offsets = frozen(starts, np.int64)
        self.members: Codes = frozen(members, np.int32)
        sizes, n_cliques = self._checked_sizes(), len(self)
        self.ties: Offsets = frozen(np.arange(n_cliques) if ties is None else ties, np.int64)
        if len(self.ties) != n_cliques or ((self.ties < 0) | (self.ties >= n_cliques)).any():
            raise ModelError("ties must give each clique the number of its table")
        table_sizes = np.zeros(self.ties.max(initial=-1) + 1)
        table_sizes[self.ties] = sizes
        if table_sizes.sum() > MAX_ENTRIES:
            raise TooLargeError(
                f"the tables would have {table_sizes.sum():.3g} entries, over the limit of "
                f"{MAX_ENTRIES:,}; the largest clique has {np.diff(self.starts).max()} variables"
            )
        if not (table_sizes.all() and np.array_equal(table_sizes[self.ties], sizes)):
            raise ModelError("each table needs a clique, and tied cliques need tables of one size")
        self.bounds: Offsets = frozen(starts_of(table_sizes.astype(np.int64)), np.int64)
        self.offsets: Offsets = frozen(self.bounds[self.ties], np.int64)
        self.size = int(self.bounds[-1])
        self.base: CliqueTable | None = None  # the table this extends, whose order is tried first
        self.names: Sequence[Hashable] = ()  # the variables' labels, for messages
        self._plans: dict[Hashable, Any] = {}

    @classmethod
    def from_scopes(
        cls, cards: ArrayLike, scopes: Sequence[Sequence[int]], ties: ArrayLike | None = None
    ) -> "CliqueTable":
        """A `CliqueTable` with one clique for each list of variables in `scopes`."""
        return cls(cards, starts_of(list(map(len, scopes))), [*chain.from_iterable(scopes)], ties)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __repr__(self) -> str:
        return (
            f"<CliqueTable: {len(self.cards)} variables, {len(self)} cliques, {self.size} entries>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = self.cards, self.starts, self.members, self.ties
        return CliqueTable, arrays, {"names": self.names}

    def scope(self, clique: int) -> Codes:
        """The variables of one clique, in the order of its table's axes."""
        return self.members[self.starts[clique] : self.starts[clique + 1]]

    def name_of(self, variable: int) -> Hashable:
        """A variable's label, or its number if it has none."""
        if self.base is not None:
            return self.base.name_of(variable)
        return self.names[variable] if self.names else variable

    def table(self, vector: Floats, clique: int) -> Floats:
        """A view of one clique's table in `theta` or `mu`, with an axis for each variable."""
        tie, shape = self.ties[clique], self.cards[self.scope(clique)]
        if len(shape) > MOST_AXES:
            check_table(shape.tolist(), f"clique {clique}", 0)
        return vector[self.bounds[tie] : self.bounds[tie + 1]].reshape(shape)

    @cached_property
    def state_starts(self) -> Offsets:
        """Where each variable starts in a flat vector of all marginals: (n_variables + 1,)."""
        return frozen(starts_of(self.cards), np.int64)

    @cached_property
    def uses(self) -> Offsets:
        """The number of cliques that share each table: (n_tables,)."""
        return frozen(np.bincount(self.ties), np.int64)

    @property
    def tied(self) -> bool:
        return len(self.bounds) < len(self.starts)

    def untied(self) -> "CliqueTable":
        """A copy in which each clique has its own table. It shares the cached plans."""
        other = CliqueTable(self.cards, self.starts, self.members)
        other._plans = self._plans
        return other

    def share_plans(self, other: "CliqueTable") -> None:
        """Reuse the cached plans of `other`, if it has the same cliques."""
        names = "cards", "starts", "members"
        if all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names):
            self._plans = other._plans

    def extended(self, scopes: Sequence[Sequence[int]]) -> "CliqueTable":
        """A copy with a further clique for each of `scopes`, whose tables come last."""
        more = CliqueTable.from_scopes(self.cards, scopes)
        other = CliqueTable(
            self.cards,
            np.concatenate([self.starts, self.starts[-1] + more.starts[1:]]),
            np.concatenate([self.members, more.members]),
            np.concatenate([self.ties, len(self.bounds) - 1 + more.ties]),
        )
        other.base = self
        return other

    def plan(self, build: Callable[["CliqueTable"], Plan]) -> Plan:
        """`build(self)`, cached. The result may depend on the scopes, but not on the ties."""
        if build not in self._plans:
            self._plans.setdefault(build, build(self))
        return self._plans[build]

    def _checked_sizes(self) -> Floats:
        """The number of entries in each clique's table, if the scopes are valid."""
        starts, members = self.starts, self.members
        falls = (starts[1:] < starts[:-1]).any()
        if self.cards.min(initial=1) < 1:
            raise ModelError(f"variable {self.cards.argmin()} has no states")
        if not len(starts) or starts[0] or starts[-1] != len(members) or falls:
            raise ModelError("starts must rise from 0 to the number of members")
        if members.min(initial=0) < 0 or members.max(initial=-1) >= len(self.cards):
            raise ModelError(f"a clique names a variable outside 0 to {len(self.cards) - 1}")
        sizes, twice = measure(self.cards, starts, members)
        if twice:
            raise ModelError(f"clique {twice[0]} has variable {twice[1]} twice")
        return sizes
