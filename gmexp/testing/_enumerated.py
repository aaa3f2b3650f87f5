"""A fitted model against an enumeration of its family's own declaration."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any
from warnings import catch_warnings

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy.special import softmax

from gmexp._base.errors import ConvergenceWarning
from gmexp._base.types import Floats, Label
from gmexp.data.frames import Frame, frame_of
from gmexp.data.labels import Labels
from gmexp.data.points import as_dense
from gmexp.kernels import Kernel
from gmexp.potentials.declared import is_linear_gaussian
from gmexp.potentials.label_kernel import label_gram
from gmexp.potentials.row_blocks import kernel_of
from gmexp.structure.factors import Expansion, LinearGaussian, Table

from ._declared import Declared, Gaps, Weights, free_weights

STEP = 1e-5


def enumerated_checks(
    model: Any, declared: Declared, refit: Callable[..., Any], variance: float | None
) -> dict[str, Callable[[], None]]:
    """Each check by name.

    `variance` is the prior's: None unless the model works row by row, and infinite for no prior.
    """
    data, states, rng = declared.data, declared.states, np.random.default_rng(0)
    node, is_linked, leaf = _to_hide(declared)
    every_third = np.arange(len(data)) % 3 == 0

    def enumeration() -> None:
        weights = model.weights_
        assert_allclose(model.log_prob(data), declared.log_probs(weights), atol=1e-8)
        if variance is not None:
            return
        cells = [pd.Series(c, dtype=object) for c in zip(*product(*states.values()), strict=True)]
        everything = frame_of(list(states), cells, cells[0].index)
        masses = np.exp(declared.joint(weights)(())).ravel()
        assert_allclose(np.exp(model.log_prob(everything)), masses, atol=1e-10)

    def inference() -> None:
        read = _read(declared)
        free = [v for v in states if v not in read]
        free = free[:-1] or free
        evidence = {v: data[v].iloc[0] for v in (*model.variables, *model.inputs) if v not in free}
        logs = declared.at(declared.joint(model.weights_)(()), np.array([0]), free)
        joint = softmax(logs).reshape([len(states[v]) for v in free])
        posterior = model.infer(evidence)
        for k, variable in enumerate(free):
            expected = np.einsum(joint, range(len(free)), [k])
            assert_allclose(posterior.marginal(variable), expected, atol=1e-8)

    def gradient() -> None:
        theta = model.theta
        steps = STEP * np.eye(len(theta))
        rises = model.log_partition(theta + steps) - model.log_partition(theta - steps)
        assert_allclose(model.expected_statistics(), rises / (2 * STEP), atol=1e-7)

    def stationarity(fitted: Any = model, gaps: Gaps | None = None, tol: float = 1e-5) -> None:
        """The objective's gradient is 0 at the fitted weights."""
        weights = fitted.weights_
        for name in weights:
            for ahead, behind, pull in _moves(declared, weights, name, variance, rng):
                first, second = (
                    declared.log_probs({**weights, name: moved}, gaps) for moved in (ahead, behind)
                )
                slope = (pull - np.sum(first - second) / (2 * STEP)) / len(data)
                assert abs(slope) < tol, f"the moments of {name!r} are off by {slope:.2g}"

    def hidden_nodes() -> None:
        gaps = {v: np.roll(every_third, k) for k, v in enumerate([*node, *leaf])}
        whole = gaps | dict.fromkeys(node, np.ones(len(data), bool))
        for each in gaps, whole:
            expected = declared.log_probs(model.weights_, each)
            assert_allclose(model.log_prob(_without(data, each)), expected, atol=1e-8)
        # With no prior, a hidden node's best weights may be infinite, and a variance may collapse.
        has_gaussians = any(map(is_linear_gaussian, declared.factors))
        gaps = whole if is_linked and variance is not None and not has_gaussians else gaps
        tol = 1e-11 if has_gaussians else None  # EM's is of the objective, and not of its slope
        with catch_warnings(action="ignore", category=ConvergenceWarning):
            stationarity(refit(_without(data, gaps), tol=tol), gaps, 1e-3)

    checks = {"enumeration": enumeration, "inference": inference}
    if variance is None:
        checks |= {"the gradient": gradient, "moment matching": stationarity}
    else:
        checks["stationarity"] = stationarity
    return checks | ({"hidden nodes": hidden_nodes} if node or leaf else {})


def _read(declared: Declared) -> set[Label]:
    """The names whose values a function or a kernel is given."""
    return {name for term in declared.terms() for name in declared.input_names(*term)}


def _to_hide(declared: Declared) -> tuple[list[Label], bool, list[Label]]:
    """At most one discrete node to sum out, whether others depend on it, and one real leaf."""
    read, linked = _read(declared), set[Label]()
    for factor in declared.factors:
        own = factor.variables if len(factor.variables) == 1 else ()
        scopes = (scope for block in factor.blocks for scope in block.scopes if len(scope) > 1)
        linked.update(v for scope in scopes for v in scope if v not in own)
    nodes = sorted((v for v in declared.states if v not in read), key=lambda v: v not in linked)
    leaves = [v for v in declared.likelihoods if v not in read and v not in linked]
    return nodes[:1], not linked.isdisjoint(nodes), leaves[:1]


def _without(data: pd.DataFrame, gaps: Gaps) -> pd.DataFrame:
    emptied = {v: np.fromiter(data[v], object, len(data)) for v in gaps}
    for variable, mask in gaps.items():
        emptied[variable][mask] = None
    return Frame(data, ()).replacing(emptied)


def _moves(
    declared: Declared, weights: Weights, name: Label, variance: float | None, rng: Any
) -> Iterator[tuple[Any, Any, float]]:
    """A block's weights a step either way in random directions, and the penalty's slope there."""
    block, scope = next(term for term in declared.terms() if term[0].name == name)
    values, potential = weights[name], block.potential
    if not isinstance(potential, Expansion):
        free = free_weights(declared.factors, name, np.shape(values))
        if isinstance(potential, LinearGaussian) and free[..., -1].any():
            variance = None  # it takes a Normal prior only if its noise is known
        is_table = (
            isinstance(potential, Table)
            and scope[-1] in declared.states
            and any(
                tuple(f.variables) == scope[-1:] and [b.name for b in f.blocks] == [name]
                for f in declared.factors
            )
        )
        for _ in range(2 * free.any()):
            direction = rng.normal(size=free.shape) * free
            if is_table and free.all():  # a family may shift each row, as it writes probabilities
                direction -= direction.mean(axis=-1, keepdims=True)
            direction /= np.linalg.norm(direction.ravel()) or 1
            pull = np.sum(direction * np.where(free, values, 0)) / variance if variance else 0.0
            yield values + STEP * direction, values - STEP * direction, pull
        return
    if np.any(block.fixed):
        return
    # The coefficients are C = A L, for the label kernel L. The squared norm is tr(A' K A L).
    gram, shape = kernel_of(block, values)(as_dense(values["points"])), values["coefficients"].shape
    coefficients = values["coefficients"].reshape(len(gram), -1)
    mixing = _label_kernel(potential, [declared.axis(v) for v in scope], coefficients.shape[1])
    projected = coefficients @ np.linalg.pinv(mixing, 1e-10, hermitian=True) @ mixing
    assert_allclose(
        coefficients,
        projected,
        atol=1e-6 * abs(coefficients).max(initial=1),
        err_msg=f"{name!r} leaves its label kernel's span",
    )
    for _ in range(2):
        dual = rng.normal(size=coefficients.shape)
        dual /= np.sqrt(np.sum(gram @ dual @ mixing * dual)) or 1
        ahead, behind = (
            {**values, "coefficients": (coefficients + step * dual @ mixing).reshape(shape)}
            for step in (STEP, -STEP)
        )
        yield ahead, behind, np.sum(dual * (gram @ coefficients))


def _label_kernel(potential: Expansion, axes: list[list[Label]], size: int) -> Floats:
    if (given := potential.label_kernel) is None:
        return np.eye(size)
    by_tuples = len(axes) > 1 or (callable(given) and not isinstance(given, Kernel))
    return label_gram(given, Labels(product(*axes) if by_tuples else axes[0], "the cells"))
