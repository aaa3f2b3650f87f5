"""A DAG whose roots are inputs, and whose other nodes each have an estimator of their parents."""

import re
from collections.abc import Callable, Iterable, Mapping
from inspect import signature
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd

from gmexp._base.checks import first_true
from gmexp._base.errors import DataError, ModelError, NotFittedError, listing
from gmexp._base.types import Floats, Label
from gmexp.data.cells import as_finite
from gmexp.data.frames import Data, Frame, frame_of
from gmexp.data.labels import Labels
from gmexp.data.times import count_time
from gmexp.optimize.report import FitReport
from gmexp.structure.graphs import check_graph, copy_graph, parents_first

from .protocol import Content, Description, Model, describe


class ConditionalModel(Model):
    """p(other nodes | roots). `estimator(graph, node)` makes a node's unfitted estimator.

    On a node, `parents` orders its inputs, `exposure` names a column that its estimator takes
    beside them, and `fitted` is that estimator's state. If its `fit` takes `alpha`, its option of
    that name may name the column. Nodes with the same `output_group` have the same parents and
    share one estimator, whose `y` has a column for each, in the graph's order.
    """

    def __init__(self, graph: nx.Graph, estimator: Callable[[nx.Graph, Label], Any]) -> None:
        check_graph(graph, directed=True)
        self._graph, self._estimator = graph, estimator
        self._outputs = [node for node in parents_first(graph) if graph.pred[node]]
        if not self._outputs:
            raise ModelError("the graph has no edge, so nothing in it depends on an input")
        self._groups = {node: _group_of(graph, node) for node in self._outputs}
        _share_parents(graph, self._groups)
        fitted = {}
        for node in self._outputs:
            attributes, found = graph.nodes[node], list(graph.pred[node])
            given = attributes.get("parents", found)
            parents = attributes["parents"] = list(given) if isinstance(given, Iterable) else []
            if len(parents) != len(found) or set(parents) != set(found):
                raise ModelError(f"the parents of {node!r} must be {listing(found)}, in any order")
            fitted[node] = estimator(graph, node)
            if "fitted" in attributes:
                fitted[node].set_state(attributes["fitted"])
        if all("fitted" in graph.nodes[group[0]] for group in self._groups.values()):
            self.estimators_ = {node: fitted[group[0]] for node, group in self._groups.items()}

    @property
    def variables(self) -> list[Label]:
        """The nodes, in order."""
        return list(self._graph)

    @property
    def graph(self) -> nx.Graph:
        """A copy that carries the family, its options and whatever has been fitted."""
        graph = copy_graph(self._graph)
        for node, estimator in self._distinct().items() if "estimators_" in vars(self) else ():
            graph.nodes[node]["fitted"] = estimator.get_state()
        return copy_graph(graph)

    @property
    def fit_report_(self) -> FitReport:
        """The nodes' reports as one: their objectives add."""
        reports = {node: estimator.fit_report_ for node, estimator in self._distinct().items()}
        steps = max(len(report.history) for report in reports.values())
        history = [sum(r.history[: k + 1][-1] for r in reports.values()) for k in range(steps)]
        reason = "; ".join(f"{node!r}: {report.reason}" for node, report in reports.items())
        converged = all(report.converged for report in reports.values())
        return FitReport(converged, steps - 1, history[-1], history, reason)

    def fit(self, data: Data) -> Self:
        """Fit each node on the rows where it is observed."""
        known = [name for node in self._outputs for name in self._known_noise(node)]
        frame, fitted = self._frame(data, self._outputs + known), dict[Label, Any]()
        for node in self._outputs:
            if not _observed(frame, [node]).any():
                raise DataError(f"{node!r} has no value in the data, so it cannot be fitted")
        for node, group in self._groups.items():
            if node not in fitted:
                estimator, rows = self._estimator(self._graph, node), _observed(frame, group)
                fitted |= dict.fromkeys(group, self._ask(estimator.fit, node, frame, fitted, rows))
        self.estimators_ = {node: fitted[node] for node in self._outputs}
        return self

    def predict(self, data: Data) -> pd.DataFrame:
        """Each node that has parents, given theirs. One that `data` lacks is its own prediction."""
        fitted, frame = self._fitted(), self._frame(data, [])
        found = {}
        for node, estimator in fitted.items():
            # scikit-learn's estimators refuse an empty batch.
            found[node] = self._ask(estimator.predict, node, frame, fitted) if len(frame) else []
            frame.columns.setdefault(node, found[node])
        return frame_of(list(found), list(found.values()), frame.index)

    def log_prob(self, data: Data) -> Floats:
        """The log predictive density of each row, given its roots. A missing leaf is summed out."""
        fitted, frame = self._fitted(), self._frame(data, self._outputs)
        total = np.zeros(len(frame))
        for node, estimator in self._distinct().items():
            if (rows := _observed(frame, self._groups[node])).any():
                total[rows] += self._ask(estimator.log_prob, node, frame, fitted, rows)
        return total

    def ask(self, data: Data, node: Label, question: str) -> Any:
        """The result of the method `question` of a node's estimator, on its parents in `data`."""
        fitted = self._fitted()
        return self._ask(getattr(fitted[node], question), node, self._frame(data, []), fitted)

    def describe(self) -> Description:
        graph, fitted = self._graph, "estimators_" in vars(self)
        parts = (
            self.estimators_ if fitted else {v: self._estimator(graph, v) for v in self._outputs}
        )
        columns: dict[Label, Content] = dict.fromkeys(graph, "real")
        for node, part in parts.items():
            attributes, target = graph.nodes[node], describe(part).target
            columns[node] = attributes.get("states", target) if target == "label" else target
            columns |= dict.fromkeys(self._known_noise(node), "real")
            if attributes.get("exposure") is not None:
                columns[attributes["exposure"]] = "real"
        report = self.fit_report_ if fitted else None
        return Description(
            graph.graph["family"], "rows", fitted, report, graph, columns, parts=parts
        )

    def saved_content(self) -> dict[str, Any]:
        return {"graph": self.graph, "state": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles have no groups."""
        self.__dict__.update({"_groups": {node: [node] for node in state["_outputs"]}, **state})

    def __repr__(self) -> str:
        state = "" if "estimators_" in vars(self) else ", not fitted"
        return f"<{self._graph.graph['family']} model of {listing(self._outputs)}{state}>"

    def _fitted(self) -> dict[Label, Any]:
        if "estimators_" not in vars(self):
            raise NotFittedError("this model is not fitted yet; call fit first")
        return self.estimators_

    def _distinct(self) -> dict[Label, Any]:
        """Each fitted estimator once, under the first node of its group."""
        return {v: each for v, each in self._fitted().items() if self._groups[v][0] == v}

    def _known_noise(self, node: Label) -> list[Label]:
        """The column that the estimator's `alpha` names, if it has one and `fit` takes it."""
        estimator = self._estimator(self._graph, node)
        name = getattr(estimator, "alpha", None)
        is_taken = isinstance(name, str) and "alpha" in signature(estimator.fit).parameters
        return [name] if is_taken else []

    def _frame(self, data: Data, outputs: list[Label]) -> Frame:
        graph = self._graph
        needed = [node for node in graph if graph.succ[node] and not graph.pred[node]] + outputs
        needed += [name for _, name in graph.nodes(data="exposure") if name is not None]
        present = list(data) if isinstance(data, pd.DataFrame | Mapping) else []
        frame = Frame(data, [name for name in [*needed, *self._outputs] if name in present])
        if absent := [name for name in needed if name not in frame.columns]:
            raise DataError(f"the data has no column {listing(absent)}")
        return frame

    def _ask(
        self, method: Callable[..., Any], node: Label, frame: Frame, fitted: Any, rows: Any = None
    ) -> Any:
        """An estimator's answer from the node's parents; and from its values too, on `rows`."""
        attributes, chosen = self._graph.nodes[node], slice(None) if rows is None else rows

        def columns(name: Label) -> list[Any]:
            """Numbers, or times for the estimator to count; for a class, one indicator a label."""
            values = pd.Series(frame.columns[name]).array
            if at := first_true(values.isna() & (True if rows is None else rows)):
                raise DataError(f"{name!r} is NaN ({frame.place(*at)}), and {node!r} depends on it")
            values = values[chosen]
            if name in fitted and (classes := describe(fitted[name]).labels) is not None:
                labels = Labels(classes, repr(name))
                return list(np.equal.outer(range(len(labels)), labels.encode(values)) * 1.0)
            timed = count_time(values, None, repr(name))[1]
            return [values if timed else as_finite(values, repr(name))]

        def renamed(row: re.Match[str]) -> str:
            """The estimator counts only the rows that it was given."""
            found = np.arange(len(frame))[chosen][int(row[1]) :]
            return frame.place(found[0]) if len(found) else row[0]

        inputs = [column for name in attributes["parents"] for column in columns(name)]
        numeric = all(isinstance(column, np.ndarray) for column in inputs)
        arguments = [np.column_stack(inputs) if numeric else pd.DataFrame(dict(enumerate(inputs)))]
        group = self._groups[node]
        if rows is not None:  # already in the parents' order
            y = [pd.Series(frame.columns[v], name=v)[rows].reset_index(drop=True) for v in group]
            arguments.append(pd.concat(y, axis=1) if len(y) > 1 else y[0])
        exposure = attributes.get("exposure")
        options = {} if exposure is None else {"exposure": columns(exposure)[0]}
        if method.__name__ == "fit" and (known := self._known_noise(node)):
            options["alpha"] = columns(known[0])[0]
        try:
            answer = method(*arguments, **options)
        except (DataError, ModelError) as error:
            message = re.sub(r"\brow (\d+)", renamed, str(error))
            raise type(error)(f"at {node!r}: {message}") from None
        if rows is not None or len(group) == 1:
            return answer
        own = np.asarray(answer)[..., group.index(node)]
        return tuple(own) if isinstance(answer, tuple) else own


def _group_of(graph: nx.Graph, node: Label) -> list[Label]:
    """The nodes that share an estimator with `node`, itself included, in the graph's order."""
    if (name := graph.nodes[node].get("output_group")) is None:
        return [node]
    if not isinstance(name, str | int):
        raise ModelError(f"the output_group of {node!r} is {name!r}; give a name")
    return [v for v, other in graph.nodes(data="output_group") if other == name and graph.pred[v]]


def _share_parents(graph: nx.Graph, groups: Mapping[Label, list[Label]]) -> None:
    """Give a group one order of its parents: that of a node which has `parents`, or a `kernel`."""
    for node, group in groups.items():
        if len(group) > 1:
            lead = max(group, key=lambda v: [k in graph.nodes[v] for k in ("parents", "kernel")])
            order = graph.nodes[lead].setdefault("parents", list(graph.pred[lead]))
            own = graph.nodes[node].setdefault("parents", order)
            if set(graph.pred[node]) != set(graph.pred[lead]) or np.any(own != order):
                raise ModelError(
                    f"{node!r} and {lead!r} are in one group, so they need the same parents, "
                    "in the same order"
                )


def _observed(frame: Frame, nodes: list[Label]) -> Any:
    """The rows in which any of the nodes has a value."""
    return np.any([pd.Series(frame.columns[node]).notna().to_numpy() for node in nodes], axis=0)
