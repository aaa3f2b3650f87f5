"""A Gaussian family's factors, compiled: the structure, and how weights fill its parameters.

A scope is a monomial, `(v,)`, `(v, v)` or `(u, v)`, and its potential is that monomial's
coefficient. Everything is gathered in flat arrays, since there may be millions of scopes.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import chain, count, repeat
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, issparse

from gmexp._base.caching import cached_property
from gmexp._base.checks import LARGEST_LOG, as_numbers
from gmexp._base.errors import ModelError, listing
from gmexp._base.segments import starts_of
from gmexp._base.types import Floats, Label, Offsets, Scope
from gmexp.data.states.tables import by_scope
from gmexp.structure.conditionals import Conditionals
from gmexp.structure.factors import Block, Factor, Fixed
from gmexp.structure.pattern import Pattern

from .design import NamedWeights, Shape, Slot
from .table_form import is_conditional

FEW_BLOCKS = 8  # as many as are quicker to read one by one
_NUMBER_TYPES = frozenset({float, int, np.float64, type(None)})


class _Placed(NamedTuple):
    """A potential as a matrix of scopes by weights, and the blocks that use it."""

    entries: tuple[np.ndarray, ...]  # rows, columns and values
    shape: Shape
    by_scope: bool
    blocks: list[int]


class GaussianForm(NamedWeights):
    """`natural = offset + matrix @ weights`, in which a weight that nobody has given is NaN.

    `natural` is `theta`, or where each variable has a factor, the parameters of the `conditionals`.
    There a fixed `-inf` on `(v, v)` makes `v` a constant: the coefficient of `(v,)`.
    """

    def __init__(
        self,
        factors: Sequence[Factor],
        positions: Mapping[Label, int],
        given: Mapping[Label, Any],
        directed: bool,
    ) -> None:
        super().__init__(given)
        conditional = is_conditional(factors, list(positions), directed)
        scopes, (cells, columns, values) = self._gather([b for f in factors for b in f.blocks])
        first, last, is_linear = _ends(scopes, positions)
        fixed = np.bincount(cells, np.where(columns < 0, values, 0), len(scopes))
        self.constants = np.full(len(positions), np.nan)
        if conditional:
            known = first[(first == last) & ~is_linear & (fixed == -np.inf)]
            self.constants[known] = np.bincount(first, np.where(is_linear, fixed, 0))[known]
        random = np.isnan(self.constants)
        self.names = [name for name, kept in zip(positions, random.tolist(), strict=True) if kept]
        if (mixed := random[first] != random[last]).any():
            raise ModelError(f"the scope {scopes[mixed.argmax()]!r} joins a constant to a variable")
        numbers, n, used = np.cumsum(random) - 1, len(self.names), random[first]
        first, last = numbers[first], numbers[last]

        places, pairwise = np.where(is_linear, first, n + first), used & (first != last)
        self.conditionals: Conditionals | None = None
        if conditional:
            self.conditionals, owners = _conditionals(factors, self.names, positions)
            parents = first + last - owners
            places[pairwise] = 2 * n + self.conditionals.find(parents[pairwise], owners[pairwise])
            inside = ((first == owners) | (last == owners)) & ~(pairwise & (places < 2 * n))
            if (outside := used & ~inside).any():
                scope = scopes[outside.argmax()]
                raise ModelError(
                    f"the scope {scope!r} must have its factor's variable, and else only inputs"
                )
        else:
            self.pattern = Pattern.joining(self.names, first[pairwise], last[pairwise])
            places[pairwise] = n + self.pattern.find(first[pairwise], last[pairwise])

        size = (self.conditionals or self.pattern).size
        if len(bad := cells[used[cells] & ~np.isfinite(values)]):
            raise ModelError(f"the potentials on {scopes[bad[0]]!r} must be finite")
        self.offset: Floats = np.zeros(size)
        np.add.at(self.offset, places[used], fixed[used])
        kept = used[cells] & (columns >= 0)
        entries = values[kept], (places[cells[kept]], columns[kept])
        self.matrix = csr_array(entries, (size, self.n_weights))
        self.matrix.eliminate_zeros()

    @cached_property
    def pattern(self) -> Pattern:
        assert self.conditionals is not None
        return self.conditionals.pattern

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The two variables of each pairwise natural parameter, as two arrays."""
        if self.conditionals is None:
            return self.pattern.first, self.pattern.second
        return self.conditionals.parents, self.conditionals.children

    @cached_property
    def saturated(self) -> bool:
        """Whether each parameter has a weight of its own: the case with closed forms."""
        matrix = self.matrix
        one_each = matrix.shape[0] == matrix.shape[1] and (np.diff(matrix.indptr) == 1).all()
        return bool(one_each and np.bincount(matrix.indices).max(initial=1) == 1)

    def forward(self, weights: Floats) -> Floats:
        return self.offset + self.matrix @ weights

    def without_held(self) -> "GaussianForm":
        """The same distributions, with the fixed weights as part of the offset."""
        other, held, names = copy(self), self.held, self.weight_names()
        other.matrix, other.n_weights = self.matrix[:, np.flatnonzero(~held)], int((~held).sum())
        other.offset = self.offset + self.matrix @ np.where(held, self.weights, 0)
        free = (name for name, is_held in zip(names, held, strict=True) if not is_held)
        other.slots = {name: Slot(slice(k, k + 1), ()) for k, name in enumerate(free)}
        vars(other).update(weights=self.weights[~held], held=held[~held], saturated=False)
        return other

    def weights_for(self, natural: Floats) -> Floats:
        """The inverse of `forward`, where the layout is saturated."""
        weights = np.empty(self.n_weights)
        weights[self.matrix.indices] = (natural - self.offset) / self.matrix.data
        return weights

    def scope(self, place: int) -> Scope:
        """The monomial of one of the natural parameters."""
        names, n = self.names, len(self.names)
        if place < 2 * n:
            return (names[place % n],) * int(1 + place // n)
        return tuple(names[end[place - 2 * n]] for end in self.ends)

    def _gather(self, blocks: list[Block]) -> tuple[list[Scope], list[np.ndarray]]:
        """All the scopes; and for each term its scope, its weight (-1 if fixed) and its value."""
        placed: dict[Any, _Placed] = {}
        weighted, shapes = [], []
        for k, block in enumerate(blocks):
            potential = block.potential
            values = getattr(potential, "values", None)
            # Blocks that share values share their matrix, unless the values go by scope.
            use = placed.get(key := (type(potential), id(values), len(block.scopes)))
            if use is None or use.by_scope:
                use = _Placed(*_features(block), isinstance(values, Mapping), [])
                placed[k if key in placed else key] = use
            use.blocks.append(k)
            if not isinstance(potential, Fixed):
                weighted.append(k)
                shapes.append(use.shape)
        scopes = [scope for block in blocks for scope in block.scopes]
        rows, columns = starts_of([len(block.scopes) for block in blocks]), np.full(len(blocks), -1)
        columns[weighted] = self._reserved([blocks[k] for k in weighted], shapes)
        parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for (row, column, data), _, _, users in placed.values():
            cells = rows.take(users)[:, None] + row, columns.take(users)[:, None] + column
            copies = data[None].repeat(len(users), 0)
            parts.append((cells[0].ravel(), cells[1].ravel(), copies.ravel()))
        return scopes, list(map(np.concatenate, zip(*parts, strict=True)))

    def _reserved(self, blocks: list[Block], shapes: list[Shape]) -> Any:
        """Where each block's weights start."""
        if len(blocks) > FEW_BLOCKS:
            given: list[Any] = [*(block.weights for block in blocks), *self._given.values()]
            cells = chain.from_iterable([own for own in given if type(own) in (list, tuple)])
            is_plain = np.bool_ not in set(map(type, cells))  # an array would hide it as a number
            if is_plain and self.reserve_all(blocks, shapes, -LARGEST_LOG):
                return starts_of(list(map(prod, shapes)))[:-1]
        starts = []
        for block, shape in zip(blocks, shapes, strict=True):
            starts.append(self.reserve(block, shape).span.start)
            if isinstance(weights := self._given.get(block.name), pd.Series):
                self._given[block.name] = by_scope(weights, block.scopes)
        return starts

    def _numbers(self, name: Label, given: Any) -> Floats:
        """`given` as floats, with NaN for None. The error for a non-number names its scopes."""
        if type(given) is list and _NUMBER_TYPES.issuperset(map(type, given)):
            with suppress(OverflowError):
                return np.array(given, np.float64)
        if not (isinstance(given, np.ndarray) and given.dtype.kind == "f"):
            span = self.slots[name].span
            cells: Any = np.array(given, object).flat
            for place, cell in zip(range(span.start, span.stop), cells, strict=False):
                if cell is None or type(cell) in (np.float16, np.float32):  # too narrow to compare
                    continue
                if not issubclass(type(cell), Real) or abs(cell) > LARGEST_LOG:
                    raise self._weight_error(place, cell)
        return super()._numbers(name, given)

    def _check_range(self, weights: Floats, by_name: Mapping[Label, Any]) -> None:
        if len(infinite := np.flatnonzero(np.isinf(weights))):
            raise self._weight_error(infinite[0], weights[infinite[0]].item())

    def _weight_error(self, place: int, value: Any) -> ModelError:
        name = next(name for name, slot in self.slots.items() if place < slot.span.stop)
        scopes = listing(map(self.scope, self.matrix[:, [place]].nonzero()[0]), 3)
        return ModelError(f"{name!r} is {value!r} on {scopes}; it must be a finite number")


def _features(block: Block) -> tuple[tuple[np.ndarray, ...], Shape]:
    """The entries of a block's matrix of scopes by weights, and the weights' own shape."""
    potential, scopes, place = block.potential, block.scopes, f"the potential of {block.name!r}"
    given: Any = getattr(potential, "values", 1.0)  # a Table has none
    if issparse(given):
        if given.shape[0] != len(scopes) or isinstance(potential, Fixed):
            raise ModelError(f"{place} must be Features with a row for each scope")
        matrix = given.tocoo(copy=False)
        return (matrix.row, matrix.col, matrix.data), given.shape[1:]
    if isinstance(given, Mapping):
        if absent := [scope for scope in scopes if tuple(scope) not in given]:
            raise ModelError(f"{place} has nothing for {absent[0]!r}")
        values = as_numbers([given[tuple(scope)] for scope in scopes], place)
    else:
        values = np.broadcast_to(as_numbers(given, place), (len(scopes), *np.shape(given)))
    shape = values.shape[1:]
    if shape and isinstance(potential, Fixed):
        raise ModelError(f"{place} has shape {shape}; a monomial has one coefficient")
    values = values.reshape(len(scopes), prod(shape))
    return (*(cells := values.nonzero()), values[cells]), shape


def _ends(scopes: list[Scope], positions: Mapping[Label, int]) -> tuple[Offsets, Offsets, Any]:
    """Each monomial's first and last variable, and whether it has only one."""
    try:
        members = np.fromiter(map(positions.__getitem__, chain.from_iterable(scopes)), np.int64)
        starts = starts_of(lengths := np.fromiter(map(len, scopes), np.int64))
        if lengths.min(initial=1) >= 1 and lengths.max(initial=0) <= 2:
            return members[starts[:-1]], members[starts[1:] - 1], lengths == 1
    except (LookupError, TypeError):
        pass
    wrong = next(
        scope
        for scope in scopes
        if not (isinstance(scope, tuple) and 0 < len(scope) < 3 and set(scope) <= positions.keys())
    )
    raise ModelError(f"the scope {wrong!r} is not (v,), (v, v) or (u, v), of the graph's nodes")


def _conditionals(
    factors: Sequence[Factor], names: list[Label], positions: Mapping[Label, int]
) -> tuple[Conditionals, Offsets]:
    """The DAG, and for each scope the variable whose factor holds it (-1 for a constant)."""
    numbers = positions if len(names) == len(positions) else dict(zip(names, count()))
    owners = np.array([numbers.get(factor.variables[0], -1) for factor in factors], np.int64)
    inputs = [u for factor in factors for u in factor.inputs]
    parents = np.fromiter(map(numbers.get, inputs, repeat(-1)), np.int64)
    children = owners.repeat([len(factor.inputs) for factor in factors])
    if len(bad := np.flatnonzero((parents < 0) | (children < 0))):
        raise ModelError(f"the input {inputs[bad[0]]!r} and its factor must be of random variables")
    owners = owners.repeat([len(factor.blocks) for factor in factors])
    counts = [len(block.scopes) for factor in factors for block in factor.blocks]
    return Conditionals(names, parents, children), owners.repeat(counts)
