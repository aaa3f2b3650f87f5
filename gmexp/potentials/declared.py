"""What can be told from a family's factors before they are compiled."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from gmexp._base.errors import ModelError, listing
from gmexp._base.types import Label, Scope
from gmexp.data.labels import Labels
from gmexp.likelihoods import Categorical, Likelihood, Normal
from gmexp.structure.factors import Block, Factor, LinearGaussian, reads_inputs

WIDE = 2**12  # entries from which a table that is a sum of far smaller blocks is not formed


class JointlyNormal(Normal):
    """The likelihood of each variable of a `real = True` family. One factor may have several."""


def is_linear_gaussian(factor: Factor) -> bool:
    blocks = factor.blocks
    return (
        bool(blocks)
        and isinstance(blocks[0].potential, LinearGaussian)
        and len(factor.variables) == 1
    )


def likelihoods_of(factors: Sequence[Factor]) -> dict[Label, Likelihood]:
    """The likelihood of each real variable. `Categorical` is what a discrete one has anyway."""
    found = {}
    for factor in factors:
        likelihood = Normal() if is_linear_gaussian(factor) else factor.likelihood
        if isinstance(likelihood, str):
            likelihood = Likelihood.named(likelihood)()
        if likelihood is None:
            continue
        names = listing(factor.variables)
        if not isinstance(likelihood, Likelihood):
            raise ModelError(f"the likelihood of {names} is {likelihood!r}; give one, or its name")
        if len(factor.variables) != 1 and not isinstance(likelihood, JointlyNormal):
            raise ModelError(f"a factor with a likelihood has one variable, not {names}")
        if type(likelihood) is not Categorical:
            found.update(dict.fromkeys(factor.variables, likelihood))
    return found


def covariates_of(factors: Sequence[Factor], nodes: Collection[Label]) -> list[Label]:
    """The names that blocks read and that are no nodes, in the order in which they come."""
    found: dict[Label, None] = {}
    for block, scope in (term for factor in factors for term in terms_of(factor)):
        if reads_inputs(block.potential):
            found.update(dict.fromkeys(inputs_of(block, scope)))
    return [name for name in found if name not in nodes]


def needs_rows(
    factors: Sequence[Factor], states: Mapping[Label, Labels], wide: bool = True
) -> bool:
    """Whether the model must be worked out row by row, as no one set of tables would serve."""
    last = None  # a potential that reads none, which many blocks may share
    for factor in factors if isinstance(factors, Sequence) else ():
        if not isinstance(factor, Factor):
            return False  # which compiling reports
        if factor.likelihood is not None:
            return True
        for block in factor.blocks:
            if block.potential is not last and reads_inputs(last := block.potential):
                return True
        if wide and len(factor.inputs) > 2 and _is_wide(factor, states):
            return True
    return False


def _is_wide(factor: Factor, states: Mapping[Label, Labels]) -> bool:
    def size(scope: Sequence[Label]) -> int:
        return prod(len(states[v]) if v in states else 2 for v in scope)

    whole = size([*factor.inputs, *factor.variables])
    return whole >= WIDE and whole > 8 * sum(size(scope) for _, scope in terms_of(factor))


def is_alone(factor: Factor) -> bool:
    return all(set(scope) <= set(factor.variables) for _, scope in terms_of(factor))


def terms_of(factor: Factor) -> Iterator[tuple[Block, Scope]]:
    return ((block, tuple(scope)) for block in factor.blocks for scope in block.scopes)


def for_scope(given: Any, block: Block, scope: Scope, what: str) -> Any:
    if not isinstance(given, Mapping):
        return given
    if scope not in given:
        raise ModelError(
            f"there are no {what} for {block.name!r} on {scope!r}; the dict's keys are scopes, "
            "which are tuples even of one node"
        )
    return given[scope]


def inputs_of(block: Block, scope: Scope) -> list[Label]:
    inputs = for_scope(block.potential.inputs, block, scope, "inputs")
    if isinstance(inputs, str) or not isinstance(inputs, Iterable):
        raise ModelError(f"the inputs of {block.name!r} must be a list of names, not {inputs!r}")
    if isinstance(inputs, set | frozenset | Iterator):
        raise ModelError(
            f"the inputs of {block.name!r} are a {type(inputs).__name__}, which cannot be read "
            "twice in one order; give a list"
        )
    names = list(inputs)
    if bad := [name for name in names if not isinstance(name, Hashable)]:
        raise ModelError(f"the inputs of {block.name!r} have {bad[0]!r}, which is no column's name")
    return names
