"""Ranked bars of a posterior's explanations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from gmexp._base.checks import check_count
from gmexp._base.errors import TooLargeError
from gmexp._base.types import Label

from ._canvas import BLUE, GREY, INK, ORANGE, axes, legend, literal, short

MOST_ROWS = 500
MOST_PAIRS = 3  # of a variable and its state, in one bar's label
MOST_STATES = 10  # of a target, each with a colour


def modes(posterior: Any, k: int, *variables: Label, ax: Axes | None = None) -> Axes:
    """The `k` most probable assignments, each named by how it differs from the best."""
    found = posterior.modes(min(check_count(k, "k", 1), MOST_ROWS + 1), *variables)
    best, peak = found[0]
    labels = [
        _pairs({v: state for v, state in states.items() if state != best[v]}) or "the best"
        for states, _ in found
    ]
    if 0 < len(variables) <= MOST_PAIRS:
        labels = [_pairs(states) for states, _ in found]
    scores = np.array([score for _, score in found])
    if peak > np.log(1e-3):
        return _bars(ax, labels, np.exp(scores), "probability", "The most probable assignments")
    title = f"The most probable assignments; the best has log probability {peak:.4g}"
    return _bars(ax, labels, np.exp(scores - peak), "probability, over the best's", title)


def entropy(posterior: Any, *variables: Label, top: int = 12, ax: Axes | None = None) -> Axes:
    """The entropy of each of the named variables, or of all: the `top` most uncertain."""
    found = {v: posterior.entropy(v) for v in variables or posterior.marginals()}
    ranked = sorted(filter(found.get, found), key=found.__getitem__, reverse=True)[: _count(top)]
    values = [found[v] for v in ranked]
    return _bars(ax, list(map(literal, ranked)), values, "entropy (nats)", "What is uncertain")


def mutual_information(
    posterior: Any, target: Label, *, top: int = 12, ax: Axes | None = None
) -> Axes:
    """The `top` unobserved variables that would tell most about `target`."""
    found = posterior.mutual_information(target).dropna().head(_count(top))
    title = f"What would tell most about {literal(target)}"
    return _bars(ax, list(map(literal, found.index)), found, "mutual information (nats)", title)


def finding_effects(
    posterior: Any, target: Label, *, top: int = 12, ax: Axes | None = None
) -> Axes:
    """The `top` findings that move the probabilities of `target`'s states most, or its mean."""
    found, name = posterior.finding_effects(target).head(_count(top)), literal(target)
    labels, title = list(map(literal, found.index)), f"Each finding's effect on {name}"
    if hasattr(posterior.marginal(target), "pdf"):
        return _bars(ax, labels, found["mean"], "change in the mean", title)
    if found.shape[1] <= 2:  # one state's gain is the other's loss
        axis = f"change in P({name} = {literal(found.columns[0])})"
        return _bars(ax, labels, found.iloc[:, 0], axis, title)
    shown = np.sort((-abs(found.to_numpy()).sum(axis=0)).argsort(kind="stable")[:MOST_STATES])
    ax = _frame(ax, labels, "change in probability", title, max(1, len(shown) / 2.5))
    height = 0.8 / len(shown)
    bars = [
        ax.barh(np.arange(len(found)) + (k + 0.5) * height - 0.4, found.iloc[:, state], height)
        for k, state in enumerate(shown)
    ]
    states = list(map(literal, found.columns[shown]))
    legend(ax, bars, states, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def sensitivity(
    posterior: Any, target: Label, state: Label, *, top: int = 12, ax: Axes | None = None
) -> Axes:
    """The `top` table entries in which `P(target = state)` has the largest derivatives."""
    found = posterior.sensitivity(target, state).head(_count(top))
    labels = [
        " | ".join(filter(None, [_pairs({v: own}), _pairs(given)]))
        for v, own, given in zip(found.variable, found.state, found.given, strict=True)
    ]
    title = f"Sensitivity of P({literal(target)} = {literal(state)})"
    return _bars(ax, labels, found.derivative, "derivative", title)


def _count(top: int) -> int:
    return check_count(top, "top", 1)


def _pairs(states: Mapping[Label, Label]) -> str:
    texts = [literal(f"{short(v, 22)}={short(state, 16)}") for v, state in states.items()]
    more = [f"and {len(texts) - MOST_PAIRS} more"] * (len(texts) > MOST_PAIRS)
    return ", ".join(texts[:MOST_PAIRS] + more)


def _frame(ax: Axes | None, labels: Sequence[str], axis: str, title: str, room: float = 1) -> Axes:
    """Axes with a row for each label, from the top. A row has `room` times the usual height."""
    if len(labels) > MOST_ROWS:
        raise TooLargeError(f"a chart has at most {MOST_ROWS} rows; ask for fewer")
    width = 5.2 + 0.075 * max(map(len, labels), default=0)
    ax = axes(ax, width, min(1.2 + 0.27 * room * max(len(labels), 2), 40))
    ax.set_yticks(range(len(labels)), labels)
    ax.tick_params(axis="y", length=0)
    ax.axvline(0, color=GREY, lw=0.8)
    ax.set(xlabel=axis, ylim=(max(len(labels), 1) - 0.4, -0.6))
    ax.set_title(title, loc="left", size="medium", wrap=True)
    return ax


def _bars(ax: Axes | None, labels: Sequence[str], values: ArrayLike, axis: str, title: str) -> Axes:
    ax, numbers = _frame(ax, labels, axis, title), np.asarray(values, float)
    reach = 1.2 * abs(numbers[np.isfinite(numbers)]).max(initial=0) or 1
    colours = np.where(numbers < 0, ORANGE, BLUE).tolist()
    bars = ax.barh(range(len(labels)), numbers.clip(-reach, reach), 0.7, color=colours)
    ax.bar_label(bars, [f"{x:z.3g}" for x in numbers], padding=3, size=8, color=INK)
    ax.use_sticky_edges = bool((numbers >= 0).all())
    ax.margins(x=0.18)
    return ax
