"""The model protocol: all that saving, the readers, the plots and the command line know of one.

They ask a model to `describe` itself, and then make the calls that its `takes` promises.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal, Protocol

import networkx as nx
import numpy as np

from gmexp._base import registry
from gmexp._base.types import Floats, Label
from gmexp.optimize.report import FitReport
from gmexp.structure.factors import Factor

Content = Literal["real", "label"] | list[Label]  # numbers, any labels, or these labels


@dataclass(frozen=True)
class Description:
    """What plots and the command line know of a model. Unused fields keep their defaults.

    takes: "evidence" for a joint model, which has `infer`; "series" for a chain of one, which
        has `filter`; "rows" for one that predicts columns
        from others; "sequences" or "arrays" for an estimator whose `X` is of those.
    graph: the model's own graph, which must not be changed.
    columns: what each named column of its data holds: "real", "label", or a list of labels.
    inputs: those of them that a joint model is conditioned on.
    binned: those of them that hold numbers, or the labels of their bins.
    undecided: those of the "real" ones that a fit makes discrete, if their columns hold labels.
    cells: those of them that hold a "vector" in each row, or "text" even where it is all digits.
    target, observations: the same, of an estimator's `y`, and of the steps of its `X` where
        those are not features.
    generative: whether it has `sample`.
    transitions: (labels, labels) probabilities if it is generative, and otherwise weights.
    parameters: arrays to print, by heading, with a row for each label.
    parts: the estimator of each node that has one.
    training_data: gives a GP's (n, d) inputs and its n outputs.
    outputs: the names of the columns of an estimator's `y`, if it has several.
    summary: a line on what was fitted.
    """

    family: str
    takes: Literal["evidence", "series", "rows", "sequences", "arrays"]
    fitted: bool
    report: FitReport | None = None
    graph: nx.Graph | None = None
    columns: Mapping[Label, Content] = field(default_factory=dict)
    target: Content = "real"
    observations: Content | None = None
    generative: bool = False
    transitions: Floats | None = None
    parameters: Mapping[str, np.ndarray] = field(default_factory=dict)
    parts: Mapping[Label, Any] = field(default_factory=dict)
    training_data: Callable[[], tuple[Floats, Floats]] | None = None
    summary: str = ""
    inputs: Sequence[Label] = ()
    binned: Collection[Label] = ()
    cells: Mapping[Label, str] = field(default_factory=dict)
    undecided: Collection[Label] = ()
    outputs: Sequence[Label] = ()

    @property
    def labels(self) -> list[Label] | None:
        """The labels that an estimator predicts, once they are known."""
        return self.target if isinstance(self.target, list) else None

    @property
    def is_estimator(self) -> bool:
        """Whether it takes `X` and `y`, and not a table of named columns."""
        return self.takes in ("sequences", "arrays")


class Model:
    """The base of everything that `compile` and `load` return."""

    def describe(self) -> Description:
        """What kind of model this is, for the plots, the readers and the command line."""
        raise NotImplementedError

    def saved_content(self) -> dict[str, Any]:
        """What a `.gmexp` file holds, from which `Family.restore` makes the model again."""
        raise NotImplementedError

    def save(self, path: str | PathLike[str]) -> None:
        """Write a `.gmexp` file, which `gmexp.load` opens."""
        family_named(self.describe().family).save_model(self, path)


class ModelFamily(Protocol):
    """What a model asks of its family. `gmexp.plugin.Family` has the details."""

    @property
    def directed(self) -> bool | None: ...
    @property
    def options(self) -> tuple[str, ...]: ...

    @property
    def real(self) -> bool: ...
    @property
    def regressions(self) -> Any: ...
    def factors(self, graph: nx.Graph, states: Mapping[Label, list[Label]]) -> Sequence[Factor]: ...
    def prepare(self, graph: nx.Graph, states: Mapping[Label, list[Label]], sample: Any) -> Any: ...
    def check(self, graph: nx.Graph) -> None: ...
    def write(self, graph: nx.Graph, weights: dict[Label, Any]) -> None: ...
    def build(self, graph: nx.Graph) -> Any: ...
    def save_model(self, model: Model, path: str | PathLike[str]) -> None: ...


def family_named(name: str) -> ModelFamily:
    return registry.find(registry.FAMILIES, name)()


def describe(model: Any) -> Description:
    """The description of one of our models, or of any other object."""
    return model.describe() if isinstance(model, Model) else by_convention(model)


def by_convention(model: Any) -> Description:
    """What can be told of an estimator from the names that scikit-learn's conventions fix."""
    found = {name: getattr(model, name, None) for name in _CONVENTIONAL}
    target: Content = "label" if found["predict_proba"] or found["predict_marginals"] else "real"
    names = found["feature_names_in_"]
    return Description(
        family=found["family"] or "",
        takes="sequences" if found["predict_marginals"] else "arrays",
        fitted=found["fit_report_"] is not None,
        report=found["fit_report_"],
        graph=found["graph"] if isinstance(found["graph"], nx.Graph) else None,
        columns=dict.fromkeys(() if names is None else names, "real"),
        target=target if found["classes_"] is None else np.asarray(found["classes_"]).tolist(),
        generative=bool(found["sample"]),
    )


_CONVENTIONAL = ("family", "graph", "classes_", "feature_names_in_", "fit_report_", "sample",
                 "predict_proba", "predict_marginals")  # fmt: skip
