"""The affine map from a family's weights to its tables, with its adjoint."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csr_array

from gmexp._base.caching import cached_property
from gmexp._base.checks import LARGEST_LOG, as_numbers, checked_logs
from gmexp._base.errors import ModelError, TooLargeError, listing
from gmexp._base.memory import MOST_AXES, check_table
from gmexp._base.segments import split
from gmexp._base.types import Floats, Label, Scope
from gmexp.data.alignment import aligned
from gmexp.data.states.tables import arranged, axes_of
from gmexp.structure.cliques import MAX_ENTRIES
from gmexp.structure.factors import Block, Factor, Features, Fixed, Table

from .labelled import PANDAS, LabelledBlocks, by_label

Shape = tuple[int, ...]
States = Mapping[Label, Sequence[Label]]

_PLAIN, _REAL = {np.ndarray, list, tuple, float}, {np.dtype(np.float64), np.dtype(np.int64)}
MOST_AT_ONCE = 2**26  # weights; more are read block by block, with checks of memory


class Term(NamedTuple):
    """What one block adds to one table."""

    name: Label
    values: Floats | None  # None for a `Table`
    fixed: bool
    axes: Shape  # the table's axes that the block's scope is over


class Slot(NamedTuple):
    """Where a block's weights lie in the flat vector."""

    span: slice
    shape: Shape


class NamedWeights:
    """All blocks' weights in one flat vector, `weights`, which is NaN where none was given."""

    def __init__(self, given: Mapping[Label, Any]) -> None:
        """`given` maps names to weights, and overrides a block's own."""
        self.n_weights, self._given = 0, dict(given)
        self._fixed: dict[Label, Any] = {}
        self._block_names: list[Label] = []  # what `reserve_all` keeps in place of slots
        self._block_shapes: list[Shape] = []

    @cached_property
    def slots(self) -> dict[Label, Slot]:
        bounds = pairwise(accumulate(map(prod, self._block_shapes), initial=0))
        blocks = zip(self._block_names, bounds, self._block_shapes, strict=True)
        return {name: Slot(slice(*ends), shape) for name, ends, shape in blocks}

    @cached_property
    def weights(self) -> Floats:
        return self.flattened(self._given)

    @cached_property
    def held(self) -> np.ndarray:
        """A mask (n_weights,) of the weights that a fit leaves alone, which must be given."""
        held = np.zeros(self.n_weights, bool)
        for name, mask in self._fixed.items():
            span, shape = self.slots[name]
            held[span] = np.broadcast_to(mask, shape).ravel()
            if np.isnan(self.weights[span][held[span]]).any():
                raise ModelError(f"{name!r} is fixed, so it needs the values that it is fixed at")
        return held

    @property
    def is_complete(self) -> bool:
        """Whether every weight is given. If none is, the vector, which may be vast, is not made."""
        has_some = bool(self._given or self._block_names or not self.n_weights)
        return has_some and not np.isnan(self.weights).any()

    def mask_of(self, names: Collection[Label]) -> np.ndarray:
        """A mask (n_weights,) of these blocks' weights."""
        sizes = [prod(slot.shape) for slot in self.slots.values()]
        return np.repeat(np.array([name in names for name in self.slots], bool), sizes)

    def unknown(self) -> list[Label]:
        """The blocks that have a weight which is not given."""
        missing = np.isnan(self.weights)
        return [name for name, slot in self.slots.items() if missing[slot.span].any()]

    def flattened(self, by_name: Mapping[Label, Any]) -> Floats:
        """The flat vector (n_weights,) of these weights, NaN elsewhere. The inverse of `named`."""
        weights = np.full(self.n_weights, np.nan)
        for name, given in by_name.items():
            if name not in self.slots:
                raise ModelError(
                    f"there is a weight {name!r} but no such feature; "
                    f"the features are {listing(self.slots)}"
                )
            span, shape = self.slots[name]
            values = self._numbers(name, given)
            if values.shape != shape and not values.size == prod(shape) == 1:
                raise ModelError(f"{name!r} has shape {values.shape}, and needs {shape}")
            weights[span] = values.ravel()
        self._check_range(weights, by_name)
        return weights

    def named(self, weights: Floats) -> dict[Label, Any]:
        """Each block's weights: an array, or a float if they have no axis."""
        return {
            name: weights[span].reshape(shape).copy() if shape else float(weights[span.start])
            for name, (span, shape) in self.slots.items()
        }

    def weight_names(self) -> list[Label]:
        """A name for each weight: its block's name, with an index if the block has several."""
        return [
            name if prod(shape) == 1 else f"{name}{list(cell)}"
            for name, (_, shape) in self.slots.items()
            for cell in np.ndindex(shape)
        ]

    def reserve(self, block: Block, shape: Shape) -> Slot:
        """The place of a block's weights, which is made if the block is the first of its name."""
        slot = self.slots.get(block.name)
        if slot is None:
            start, self.n_weights = self.n_weights, self.n_weights + prod(shape)
            slot = self.slots[block.name] = Slot(slice(start, self.n_weights), shape)
        elif slot.shape != shape:
            raise ModelError(f"{block.name!r} ties weights of two shapes, {slot.shape} and {shape}")
        if block.weights is not None:
            self._given.setdefault(block.name, block.weights)
        if block.fixed is not False:
            self._fixed[block.name] = block.fixed
        return slot

    def reserve_all(self, blocks: list[Block], shapes: list[Shape], least: float) -> bool:
        """In place of `reserve`, read all the blocks' weights at once, with no object for each.

        It returns False, and does nothing, unless each block has a name of its own, and plain
        numbers of its shape, from `least` up. So only `reserve` and `flattened` word errors.
        """
        names, given = [block.name for block in blocks], [block.weights for block in blocks]
        if len(distinct := set(names)) < len(names) or not distinct.issuperset(self._given):
            return False
        given = list(map(self._given.get, names, given)) if self._given else given
        if not _PLAIN.issuperset(map(type, given)) or not 0 < sum(map(prod, shapes)) < MOST_AT_ONCE:
            return False
        try:
            arrays = list(map(np.asarray, given))
        except (TypeError, ValueError):
            return False
        is_real = _REAL.issuperset(map(attrgetter("dtype"), arrays))
        if not is_real or list(map(attrgetter("shape"), arrays)) != shapes:
            return False
        weights = np.concatenate(arrays, axis=None, dtype=np.float64)
        if not least <= weights.min() <= weights.max() <= LARGEST_LOG:
            return False
        self.weights, self.n_weights, self._given = weights, len(weights), {}
        self._fixed = {block.name: block.fixed for block in blocks if block.fixed is not False}
        shared: dict[Shape, Shape] = {}
        self._block_names, self._block_shapes = names, list(map(shared.setdefault, shapes, shapes))
        return True

    def _numbers(self, name: Label, given: Any) -> Floats:
        return as_numbers(given, f"the weights of {name!r}")

    def _check_range(self, weights: Floats, by_name: Mapping[Label, Any]) -> None:
        raise NotImplementedError


class Design(NamedWeights):
    """`tables = offset + matrix @ weights`, flat. Scopes whose terms are the same share a table.

    Scope `scopes[c]` has table `ties[c]`. `scopes` is read only once all have been added.
    """

    def __init__(self, states: States, given: Mapping[Label, Any]) -> None:
        super().__init__(given)
        self.members: list[Label] = []  # of the scopes, end to end
        self.lengths: list[int] = []
        self.is_tied = False
        self.size, self.states, self._labelled = 0, states, LabelledBlocks(states)
        self._shapes: dict[Shape, Shape] = {}  # so that equal shapes are stored once
        self._known: dict[Any, int] = {}
        self._arrays: dict[int, tuple[Any, Floats]] = {}

    @cached_property
    def scopes(self) -> list[Scope]:
        return list(split(self.members, self.lengths))

    @cached_property
    def ties(self) -> list[int]:
        return list(range(len(self._block_names)))

    @cached_property
    def tables(self) -> list[tuple[Shape, list[Term]]]:
        return [
            (shape, [Term(name, None, False, _in_order(len(shape)))])
            for name, shape in zip(self._block_names, self._block_shapes, strict=True)
        ]

    @classmethod
    def joint(cls, blocks: list[Block], states: States, given: Mapping[Label, Any]) -> "Design":
        """A table for each scope, in the order in which they are first written."""
        design = cls(states, given)
        scopes = dict.fromkeys([tuple(scope) for block in blocks for scope in block.scopes])
        if design._add_free_tables(blocks, list(scopes)):
            return design
        terms: dict[Scope, list[Term]] = {}
        for block in blocks:
            for scope in map(tuple, block.scopes):
                terms.setdefault(scope, []).append(design._term(block, scope, scope))
        for scope, parts in terms.items():
            design._add_table(scope, parts)
        return design

    @classmethod
    def conditional(
        cls, factors: Sequence[Factor], states: States, given: Mapping[Label, Any]
    ) -> "Design":
        """A table for each factor, over its inputs and then its variables."""
        design = cls(states, given)
        wholes = [(*factor.inputs, *factor.variables) for factor in factors]
        blocks = [factor.blocks[0] for factor in factors if len(factor.blocks) == 1]
        if design._add_free_tables(blocks, wholes):
            return design
        for factor, whole in zip(factors, wholes, strict=True):
            design.add(whole, ((b, tuple(scope)) for b in factor.blocks for scope in b.scopes))
        return design

    def add(self, whole: Scope, terms: Iterable[tuple[Block, Scope]]) -> int:
        """Add a table over `whole`, the sum of blocks on scopes within it. Return its number."""
        self._add_table(whole, [self._term(block, scope, whole) for block, scope in terms])
        return self.ties[-1]

    @cached_property
    def free(self) -> np.ndarray:
        """A mask (n_weights,) of the weights that belong to a `Table`."""
        names = {term.name for _, terms in self.tables for term in terms if term.values is None}
        return self.mask_of(names)

    @cached_property
    def is_identity(self) -> bool:
        """Whether the weights are the tables, one for one: the case with closed forms."""
        whole = [
            terms[0].name
            for shape, terms in self.tables
            if len(terms) == 1 and terms[0].values is None
            if terms[0].axes == _in_order(len(shape))
        ]
        return len(whole) == len(self.tables) and whole == list(self.slots)

    def forward(self, weights: Floats) -> Floats:
        return weights if self.is_identity else self.offset + self.matrix @ weights

    def linear(self, step: Floats) -> Floats:
        """`forward` without the offset."""
        return step if self.is_identity else self.matrix @ step

    def adjoint(self, gradient: Floats) -> Floats:
        """The gradient in the weights (n_weights,), from that in the tables (size,)."""
        return gradient if self.is_identity else self.matrix.T @ gradient

    def by_columns(self, by_name: Mapping[Label, Any]) -> dict[Label, Any]:
        """Return each block's numbers in the order of its features' columns, if those are named."""
        columns = self._labelled.columns
        return {name: aligned(v, columns.get(name), repr(name)) for name, v in by_name.items()}

    def largest_features(self) -> Floats:
        """Each weight's largest absolute feature value, or 1 if all are zero: (n_weights,)."""
        largest = np.zeros(self.n_weights)
        np.maximum.at(largest, self.matrix.indices, abs(self.matrix.data))
        return np.where(largest > 0, largest, 1)

    @cached_property
    def offset(self) -> Floats:
        offset, start = np.zeros(self.size), 0
        for shape, terms in self.tables:
            for term in terms:
                if term.fixed and term.values is not None:
                    offset[start : start + prod(shape)] += term.values.ravel()[_cells(shape, term)]
            start += prod(shape)
        return offset

    @cached_property
    def matrix(self) -> csr_array:
        entries, start = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))], 0
        for shape, terms in self.tables:
            for term in (term for term in terms if not term.fixed):
                span, cells = self.slots[term.name].span, _cells(shape, term)
                if term.values is None:
                    rows, columns, values = np.arange(len(cells)), cells, np.ones(len(cells))
                else:
                    dense = term.values.reshape(cells.max() + 1, span.stop - span.start)[cells]
                    rows, columns = dense.nonzero()
                    values = dense[rows, columns]
                entries.append((start + rows, span.start + columns, values))
            start += prod(shape)
        rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
        return coo_array((values, (rows, columns)), (self.size, self.n_weights)).tocsr()

    def _add_free_tables(self, blocks: list[Block], scopes: list[Scope]) -> bool:
        """Add all the tables at once, if each is one block's weights, and those are given."""
        own = [
            tuple(block.scopes[0])
            for block in blocks
            if len(block.scopes) == 1 and type(block.potential) is Table
        ]
        if len(own) < len(blocks) or own != scopes:
            return False
        members, lengths = list(chain.from_iterable(scopes)), list(map(len, scopes))
        try:
            shapes = list(split(map(len, map(self.states.__getitem__, members)), lengths))
        except KeyError:
            return False
        if not self.reserve_all(blocks, shapes, -np.inf):
            return False
        self.members, self.lengths = members, lengths
        self.size, self.is_identity = self.n_weights, True
        return True

    def _shape_of(self, scope: Scope) -> Shape:
        try:
            shape = tuple(map(len, map(self.states.__getitem__, scope)))
        except KeyError as error:
            raise ModelError(f"the scope {scope!r} has {error}, which is not a node") from None
        return self._shapes.setdefault(shape, shape)

    def _term(self, block: Block, scope: Scope, whole: Scope) -> Term:
        potential, shape, values = block.potential, self._shape_of(scope), None
        axes = _in_order(len(scope))
        if scope != whole:
            if not set(scope) <= set(whole):
                raise ModelError(f"{block.name!r} is over {scope!r}, outside its factor {whole!r}")
            axes = tuple(map(whole.index, scope))
        weight_shape, fixed = shape, isinstance(potential, Fixed)
        if not isinstance(potential, Table):
            place = f"{block.name!r} on {scope!r}"
            assert isinstance(potential, Features | Fixed)  # a design is given no other
            given = potential.values
            if isinstance(given, Mapping) and scope not in given:
                raise ModelError(f"there are no values for {place}")
            given = given[scope] if isinstance(given, Mapping) else given
            if isinstance(given, PANDAS):
                given = self._labelled.values(block, scope, given)
            values = self._array(given, place, fixed)
            weight_shape = values.shape[len(shape) :]
            if values.shape[: len(shape)] != shape or (fixed and weight_shape):
                raise ModelError(f"{place} has shape {values.shape}, and its states make {shape}")
        if not fixed:
            self.reserve(block, weight_shape)
            if isinstance(weights := self._given.get(block.name), PANDAS):
                self._given[block.name] = np.asarray(self._labelled.weights(block, scope, weights))
        return Term(block.name, values, fixed, axes[: len(shape)])

    def _check_range(self, weights: Floats, by_name: Mapping[Label, Any]) -> None:
        if not ((abs(weights) <= LARGEST_LOG) | (self.free & (weights < 0))).all():
            for name, given in by_name.items():
                if np.ndim(self._fixed.get(name, False)):  # outside a mask, NaN is left to a fit
                    given = weights[self.slots[name].span]
                    given = given[~np.isnan(given)]
                checked_logs(given, repr(name), bool(self.free[self.slots[name].span].all()))

    def _array(self, given: Any, place: str, fixed: bool) -> Floats:
        """`given` as a checked array, cached by id to detect ties. Holding it keeps its id."""
        key = 2 * id(given) + fixed
        if key not in self._arrays:
            self._arrays[key] = given, checked_logs(given, place, fixed)
        return self._arrays[key][1]

    def _add_table(self, scope: Scope, terms: list[Term]) -> None:
        shape = self._shape_of(scope)
        signature = shape, *[(term.name, id(term.values), term.axes) for term in terms]
        number = self._known.setdefault(signature, len(self.tables))
        if number == len(self.tables):
            self.tables.append((shape, terms))
            self.size += prod(shape)
            if self.size > MAX_ENTRIES:
                raise TooLargeError(
                    f"with the clique of {listing(scope)} ({len(scope)} variables), the tables "
                    f"pass the limit of {MAX_ENTRIES:,} entries; use smaller cliques"
                )
            if len(shape) > MOST_AXES:
                check_table(shape, f"the table of {listing(scope, 4)}", 0)
        else:
            self.is_tied = True
        self.members += scope
        self.lengths.append(len(scope))
        self.ties.append(number)


def as_table(
    values: Any, states: Sequence[Sequence[Label]], name: str, variables: Sequence[Label] = ()
) -> Floats:
    """Return a float array with an axis for each list of states. Errors call it `name`.

    A Series or a DataFrame goes by its labels, and a level that is named after one of
    `variables` goes to that variable's axis.
    """
    shape = tuple(map(len, states))
    if type(values) is np.ndarray and values.shape == shape:
        return as_numbers(values, name)
    if len(shape) > MOST_AXES:
        check_table(shape, name, 0)
    if len(shape) > 1 and isinstance(values, list | tuple):
        values = _rows_by_label(values, states[1:], name, variables[1:])
    if isinstance(values, pd.Series | pd.DataFrame) and values.size == prod(shape):
        table = arranged(as_numbers(values, name), axes_of(values), states, variables)
        if table is not None:
            return table
        if not all(isinstance(axis, pd.RangeIndex) for axis in values.axes):
            raise ModelError(f"the labels of {name} are not its states, {listing(states)}")
    table = as_numbers(values, name)
    if table.shape != shape:
        raise ModelError(f"{name} has shape {table.shape}, and its states make {shape}")
    return table


@cache
def _in_order(count: int) -> Shape:
    return tuple(range(count))


def _cells(shape: Sequence[int], term: Term) -> np.ndarray:
    """For each cell of a table, the cell of the term's own scope that it agrees with."""
    if term.axes == _in_order(len(shape)):
        return np.arange(prod(shape))
    cells, grid = np.zeros(shape, int), np.indices(shape, sparse=True)
    for axis in term.axes:
        cells = cells * shape[axis] + grid[axis]
    return cells.ravel()


def _rows_by_label(
    rows: Any, states: Sequence[Sequence[Label]], name: str, variables: Sequence[Label]
) -> list[Any]:
    """Return nested lists in which each pandas table is in the order of `states`."""
    found = []
    for row in rows:
        if isinstance(row, PANDAS):
            row = by_label(row, states, variables, name)
        elif len(states) > 1 and isinstance(row, list | tuple):
            row = _rows_by_label(row, states[1:], name, variables[1:])
        found.append(row)
    return found
