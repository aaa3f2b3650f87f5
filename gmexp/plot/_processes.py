"""A Gaussian process with its training data: a band along one input, or a map over two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from gmexp._base.errors import DataError, NotFittedError, UnsupportedError, listing
from gmexp._base.types import Floats, Label
from gmexp.models.protocol import Model, describe

from ._canvas import BLUE, INK, axes, legend, literal

STEPS = {1: 300, 2: 80}  # along each input that is drawn


class Subject(NamedTuple):
    estimator: Any
    inputs: list[Label]
    output: Label
    X: Floats
    y: Floats  # for classes, their positions; for counts, in one unit of exposure
    shown: dict[int, Label]  # the columns of y to draw, and their names


def gp(
    model: Any,
    node: Label = None,
    *,
    inputs: Sequence[Label] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The predictions of a GP estimator, or of a `node` of a `gp` model (by default its last).

    Of an estimator with several outputs, `node` picks one, by name or else by position.
    `inputs` are the one or two to draw, by name or else by position; the others are held at their
    medians. The band holds a new observation with probability `level`.
    """
    process = _process(model, node)
    names = process.inputs
    chosen = list(names[: 2 if len(names) == 2 else 1] if inputs is None else inputs)
    if len(set(chosen)) != len(chosen) or len(chosen) not in STEPS or set(chosen) - set(names):
        raise DataError(f"inputs is {inputs!r}; choose one or two of {listing(names)}")
    columns = [names.index(name) for name in chosen]
    lines = [_line(process.X[:, column], STEPS[len(columns)]) for column in columns]
    grid = np.tile(np.median(process.X, axis=0), (len(lines[0]) ** len(lines), 1))
    grid[:, columns] = np.column_stack([axis.ravel() for axis in np.meshgrid(*lines)])
    ax = axes(ax, 6.4, 3.8 if len(columns) == 1 else 4.8)
    if len(columns) == 1:
        _band(ax, process, grid, columns[0], level)
    else:
        _map(ax, process, grid, columns, lines)
    labels = [
        literal(f"input {name}" if names == [*range(len(names))] else name) for name in chosen
    ]
    ax.set_xlabel(labels[0])
    if len(labels) == 2:
        ax.set_ylabel(labels[1])
    if len(names) > len(columns):
        ax.set_title("other inputs at their medians", loc="left", size="medium")
    return ax


def _process(model: Any, node: Label) -> Subject:
    estimator, about = model, describe(model)
    names, outputs = list(about.columns), list(about.outputs)
    if about.takes == "rows" and about.graph is not None:
        if not about.fitted:
            raise NotFittedError("this model is not fitted yet; call fit first")
        node = list(about.parts)[-1] if node is None else node
        if node not in about.parts:
            raise DataError(
                f"{node!r} is not a GP of this model; choose from {listing(about.parts)}"
            )
        estimator, names = about.parts[node], []
        for parent in about.graph.nodes[node]["parents"]:  # a class is one input for each label
            held = about.columns[parent]
            names += [f"{parent}={label}" for label in held] if isinstance(held, list) else [parent]
        outputs = [v for v in about.graph if about.parts.get(v) is estimator]
        about = describe(estimator)
    if about.takes == "arrays" and isinstance(estimator, Model):
        estimator.check_fitted()  # type: ignore[attr-defined]
    if about.training_data is None:
        raise UnsupportedError(f"this picture is of a GP, not a {type(model).__name__}")
    X, y = about.training_data()
    shown = dict(enumerate(outputs or range(y[0].size)))
    if node is not None and len(shown) > 1:
        if node not in shown.values():
            raise DataError(f"{node!r} is not an output; choose from {listing(shown.values())}")
        shown = {k: name for k, name in shown.items() if name == node}
    output = "y" if node is None else node
    return Subject(estimator, names or [*range(X.shape[1])], output, X, y, shown)


def _as_fitted(estimator: Any, grid: Floats) -> Any:
    """scikit-learn wants the columns named as they were."""
    names = list(describe(estimator).columns)
    return pd.DataFrame(grid, columns=names) if names else grid


def _line(values: Floats, steps: int) -> Floats:
    margin = 0.04 * (np.ptp(values) or abs(values[0]) or 1)
    return np.linspace(values.min() - margin, values.max() + margin, steps)


def _band(ax: Axes, process: Subject, grid: Floats, column: int, level: float) -> None:
    estimator, _, output, X, y, shown = process
    line, seen, asked = grid[:, column], X[:, column], _as_fitted(estimator, grid)
    if describe(estimator).labels:
        curves = []
        for k, p in enumerate(estimator.predict_proba(asked).T):
            curves += ax.plot(line, p, color=f"C{k}")
            ax.plot(seen[y == k], np.full(np.sum(y == k), -0.04 * (k + 1)), "|", color=f"C{k}")
        ax.set_ylabel(f"P({literal(output)})")
        legend(ax, curves, [*map(literal, estimator.classes_)], fontsize="small", loc="best")
    else:
        size = 7 if len(X) < 500 else 3
        parts = estimator.predict(asked), *estimator.predict_interval(asked, level)
        means, lows, highs = (np.reshape(np.asarray(part), (len(line), -1)).T for part in parts)
        for k, name in shown.items():
            mean, low, high = means[k], lows[k], highs[k]
            colour, dots = (BLUE, INK) if len(shown) == 1 else (f"C{k}", f"C{k}")
            labels: list[Any] = ["data", "mean", f"{level * 100:g}% of new data"]
            labels = labels if k == min(shown) else [None] * 3
            if len(shown) > 1 and describe(estimator).outputs:
                labels[1] = f"mean of {literal(name)}"
            ax.plot(seen, y[:, k], ".", color=dots, ms=size, alpha=0.6, mew=0, label=labels[0])
            ax.plot(line, mean, color=colour, lw=1.8, label=labels[1])
            ax.fill_between(line, low, high, color=colour, alpha=0.18, lw=0, label=labels[2])
        ax.set_ylabel(literal(output))
        ax.legend(frameon=False, fontsize="small", loc="best")
    ax.set_xlim(line[0], line[-1])


def _map(ax: Axes, process: Subject, grid: Floats, columns: list[int], lines: list[Floats]) -> None:
    estimator, _, output, X, y, shown = process
    asked, shape = _as_fitted(estimator, grid), (len(lines[1]), len(lines[0]))
    extent = (lines[0][0], lines[0][-1], lines[1][0], lines[1][-1])
    style: dict[str, Any] = {"extent": extent, "origin": "lower", "aspect": "auto"}
    dots: dict[str, Any] = {
        "s": 22 if len(X) < 500 else 5,
        "edgecolors": "white",
        "linewidths": 0.5,
    }
    if describe(estimator).labels:
        colours = np.array([to_rgb(f"C{k}") for k in range(len(estimator.classes_))])
        blend = (estimator.predict_proba(asked) @ colours).reshape(*shape, 3)
        ax.imshow((0.55 + 0.45 * blend).clip(0, 1), interpolation="bilinear", **style)
        marks = [
            ax.scatter(*X[y == k][:, columns].T, color=colour, **dots)
            for k, colour in enumerate(colours)
        ]
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        labels = [*map(literal, estimator.classes_)]
        legend(ax, marks, labels, title=literal(output), fontsize="small", **beside)
    else:
        k = min(shown)
        mean = np.asarray(estimator.predict(asked)).reshape(*shape, -1)[..., k]
        output = shown[k] if describe(estimator).outputs else output
        image = ax.imshow(mean, interpolation="bilinear", **style)
        low, high = image.get_clim()
        ax.scatter(X[:, columns[0]], X[:, columns[1]], c=y[:, k], vmin=low, vmax=high, **dots)
        ax.figure.colorbar(image, ax=ax, label=f"mean of {literal(output)}")
    ax.set(xlim=extent[:2], ylim=extent[2:])
