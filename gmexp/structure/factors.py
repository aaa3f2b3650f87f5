"""How a family declares its model: factors, made of blocks of cliques that share weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, TypeAlias

import networkx as nx
from numpy.typing import ArrayLike

from gmexp._base import registry
from gmexp._base.errors import ModelError, listing
from gmexp._base.types import Label, Scope

Inputs: TypeAlias = Sequence[Label] | Mapping[Scope, Sequence[Label]]
Values: TypeAlias = ArrayLike | Mapping[Scope, ArrayLike] | Callable[[Any], ArrayLike]


@dataclass(frozen=True)
class Table:
    """A free weight for each joint state of the scope: the log-potentials themselves.

    With `inputs`, as in `Features`, there is a table for each, which its value multiplies. The
    weights are then (inputs, *scope's axes).
    """

    inputs: Inputs = ()


@dataclass(frozen=True)
class Features:
    """Log-potentials `values @ weights`. The axes are the scope's states, then the weights'.

    `values` is one array for every scope, or a dict from scope to array. In a real family, whose
    scopes have no states, it may also be a SciPy sparse matrix of scopes by weights.

    `inputs` names columns: a list for every scope, or a dict from scope to list. `values` is then
    a function from their (n, d) array to (n, *scope's axes, *weights' axes).
    """

    values: Values
    inputs: Inputs = ()


@dataclass(frozen=True)
class Fixed:
    """Log-potentials that have no weights: one array for every scope, or a dict of them.

    With `inputs`, as in `Features`, `values` is a function from (n, d) to (n, *scope's axes).
    """

    values: Values
    inputs: Inputs = ()


@dataclass(frozen=True)
class Expansion:
    """One function f(x, y) for all the block's scopes, penalised by half its squared RKHS norm.

    The kernel is `kernel(x, x') * label_kernel(y, y')`, where x is the `inputs`, as in `Features`.
    `label_kernel` is a matrix over the scope's cells in C order, or a function of two tuples of
    states; by default it is the identity. With `joint`, `kernel` sees x followed by the positions
    of the scope's states. `n_inducing` is a number of inducing points, or the points, which
    in a DataFrame go by their column labels. `kernel` may be the name of one, for its defaults.
    With `optimize`, `fit` tunes the kernel by the evidence, if the factor is a Gaussian process.
    """

    kernel: Any
    inputs: Inputs
    _: KW_ONLY
    label_kernel: Any = None
    joint: bool = False
    n_inducing: Any = None
    optimize: bool = False

    def __post_init__(self) -> None:
        if self.optimize not in (True, False):
            raise ModelError(f"optimize is {self.optimize!r}; it must be True or False")
        if isinstance(self.kernel, str):
            kind = registry.find(registry.KERNELS, self.kernel)
            try:
                object.__setattr__(self, "kernel", kind())
            except TypeError:
                raise ModelError(
                    f"the kernel {self.kernel!r} needs arguments; give {kind.__name__}(...)"
                ) from None


@dataclass(frozen=True)
class LinearGaussian:
    """A real node that is linear in `inputs`, plus normal noise, in each state of its parents.

    It is its factor's only block, on the scope (*discrete parents, node). The weights are
    (*parents' axes, inputs + 2): the intercept, a slope for each input, and the variance, which
    may be 0. One that is NaN is left for `fit`. Unobserved nodes of this kind integrate exactly.
    """

    inputs: Inputs = ()


Potential: TypeAlias = Table | Features | Fixed | Expansion | LinearGaussian
_READERS, _SCOPES = (Expansion, LinearGaussian), frozenset({tuple, list})


@dataclass(frozen=True, slots=True)
class Block:
    """One potential on some scopes, with one set of weights. Blocks of one name are tied.

    The weights are `graph.graph["weights"][name]`, else `weights`, else left for `fit`.
    `fixed` is True, or a mask in the weights' shape, for those that `fit` leaves alone.
    """

    name: Label
    scopes: Sequence[Scope]
    potential: Potential
    weights: ArrayLike | None = None
    fixed: ArrayLike = False

    def __init__(
        self,
        name: Label,
        scopes: Sequence[Scope],
        potential: Potential,
        weights: ArrayLike | None = None,
        fixed: ArrayLike = False,
    ) -> None:
        if not isinstance(potential, Potential):
            raise ModelError(
                f"{name!r} needs Table(), Features(values) or Fixed(values), or an Expansion"
            )
        for scope in (scopes := list(scopes)):
            if type(scope) not in _SCOPES:
                raise ModelError(f"each scope of {name!r} must be a tuple of nodes, as in (v,)")
        set_name, set_scopes, set_potential, set_weights, set_fixed = _BLOCK_SETTERS
        set_name(self, name)
        set_scopes(self, scopes)
        set_potential(self, potential)
        set_weights(self, weights)
        set_fixed(self, fixed)


@dataclass(frozen=True, slots=True)
class Auxiliary:
    """A variable that is no node: it is summed out of every answer, and users never see it.

    It splits the distribution of `node` in a DAG into small factors, and has the states of `node`.
    It needs a factor of its own, listed before the others that use it, which are those of `node`
    and of its other auxiliaries. `name` tells those apart.
    """

    node: Label
    name: Label

    def __repr__(self) -> str:
        return repr(self.node)


def node_of(variable: Label) -> Label:
    """The node that a variable is, or belongs to."""
    return variable.node if isinstance(variable, Auxiliary) else variable


@dataclass(frozen=True, slots=True)
class Factor:
    """A distribution of `variables` given `inputs`: exp of the sum of `blocks`, normalised.

    With a `likelihood`, its one variable is a number or a vector, whose axis in a table runs over
    the likelihood's statistics. The blocks then add up to the natural parameters.
    """

    variables: Sequence[Label]
    blocks: Sequence[Block]
    inputs: Sequence[Label] = ()
    likelihood: Any = None

    def __init__(
        self,
        variables: Sequence[Label],
        blocks: Sequence[Block],
        inputs: Sequence[Label] = (),
        likelihood: Any = None,
    ) -> None:
        if type(blocks) is not list and isinstance(blocks, Iterable):
            blocks = list(blocks)  # a generator would be empty when it is read again
        for block in blocks if type(blocks) is list else [None]:
            if not isinstance(block, Block):
                raise ModelError(f"the factor of {listing(variables)} needs a list of Block")
        set_variables, set_blocks, set_inputs, set_likelihood = _FACTOR_SETTERS
        set_variables(self, variables)
        set_blocks(self, blocks)
        set_inputs(self, inputs)
        set_likelihood(self, likelihood)


# Each node may have a block and a factor, and a frozen dataclass's own `__init__` is twice as slow.
_BLOCK_SETTERS, _FACTOR_SETTERS = (
    tuple(getattr(kind, field.name).__set__ for field in fields(kind)) for kind in (Block, Factor)
)


def auxiliaries_of(factors: Sequence[Factor]) -> list[Auxiliary]:
    """The auxiliary variables, in the order of their factors."""
    valid = [f for f in factors if isinstance(f, Factor)] if isinstance(factors, Sequence) else []
    return [v for factor in valid for v in factor.variables if type(v) is Auxiliary]


def reads_inputs(potential: Potential) -> bool:
    """Whether a potential's values differ from row to row."""
    if isinstance(potential, _READERS):
        return True
    is_empty = isinstance(potential.inputs, (tuple, Sized)) and not len(potential.inputs)
    return not is_empty or callable(getattr(potential, "values", None))


def with_fixed(factors: Sequence[Factor], graph: nx.Graph) -> Sequence[Factor]:
    """The factors of a DAG, with the blocks held that their nodes' `fixed` names: all, if True."""
    nodes = graph.nodes(data="fixed") if graph.is_directed() else ()
    fixed = {node: names for node, names in nodes if names is not None}

    def held(factor: Factor) -> Factor:
        given = fixed.get(node_of(factor.variables[0])) if len(factor.variables) == 1 else None
        if given is None:
            return factor
        names = [given] if isinstance(given, str) else given if isinstance(given, Iterable) else ()
        is_all = not isinstance(given, Iterable) and bool(given)
        blocks = [replace(b, fixed=True) if is_all or b.name in names else b for b in factor.blocks]
        return replace(factor, blocks=blocks)

    return list(map(held, factors)) if fixed else factors


def has_fixed(graph: nx.Graph) -> bool:
    """Whether a node or an edge has a `fixed` that holds anything."""
    given = [*graph.nodes(data="fixed"), *graph.edges(data="fixed")]
    return any(len(fixed) if isinstance(fixed, Sized) else fixed for *_, fixed in given)
