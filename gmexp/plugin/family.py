"""The base of every model family."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, ClassVar

import networkx as nx

from gmexp._base import registry
from gmexp._base.collector import collector_paused
from gmexp._base.errors import ModelError, UnsupportedError
from gmexp._base.types import Label
from gmexp.formats import native
from gmexp.formats.disk import suffix
from gmexp.learning.search.columns import Columns
from gmexp.learning.search.fitted import fitted_score
from gmexp.learning.search.lasso import Lasso
from gmexp.learning.search.scores import Criterion
from gmexp.models.compiled import compile_model
from gmexp.models.joint import JointModel
from gmexp.models.protocol import Model
from gmexp.models.time.chain import ChainModel
from gmexp.models.time.unrolled import Unrolled
from gmexp.structure.factors import Factor
from gmexp.structure.graphs import check_graph
from gmexp.structure.template import UNROLLED, is_template


class Family:
    """A kind of model. `factors` is the one method that a joint model's family must have."""

    group: ClassVar[str] = registry.FAMILIES
    directed: ClassVar[bool | None] = None  # True for a DAG, False for a Graph, None for either
    real: ClassVar[bool] = False  # whether variables are real numbers, jointly Gaussian
    options: ClassVar[tuple[str, ...]] = ()  # keywords of `compile`, found in `graph.graph`
    # What it reads, as {"graph": names, "node": names, "edge": names}. With None, anything passes.
    attributes: ClassVar[Mapping[str, Sequence[str]] | None] = None
    estimators: ClassVar[tuple[type, ...]] = ()  # the classes that its files may name
    # For a real DAG: the same family in `LinearGaussian` blocks, which fits it if some are `fixed`.
    regressions: ClassVar[type["Family"] | None] = None
    # Whether a graph search keeps numbers from being labels' parents, unless constraints ask that.
    labels_first: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "attributes" not in vars(cls):  # a subclass may read more than its base declares
            cls.attributes = None
        if "factors" in vars(cls) and "regressions" not in vars(cls):
            cls.regressions = None
        # A base's score is not that of other factors.
        for hook in "local_score", "lasso":
            own = (vars(base).keys() & {hook, "factors", "factors_of"} for base in cls.__mro__)
            if hook not in next(filter(None, own)):
                setattr(cls, hook, getattr(Family, hook))

    def factors(self, graph: nx.Graph, states: Mapping[Label, list[Label]]) -> Sequence[Factor]:
        """Return the model's list of `Factor`s. `states` has those of each discrete node.

        Where a node declares none, a first call shows whether it is real: it is absent from
        `states`, and looking it up gives two stand-ins.
        """
        raise ModelError(f"the family {graph.graph['family']!r} has no `factors` method")

    def check(self, graph: nx.Graph) -> None:
        """Raise `ModelError` for a fault in the graph. Its states may not be known yet."""

    def prepare(
        self, graph: nx.Graph, states: Mapping[Label, list[Label]], sample: Callable[[], Any]
    ) -> Mapping[Label, Mapping[str, Any]]:
        """Return attributes, by node, that `factors` needs and that depend on the data.

        `sample()` gives a DataFrame of at most 1,000 of the rows.
        """
        return {}

    def local_score(self, columns: Columns, criterion: Criterion) -> Any:
        """For `learn_structure`: a function of a node and a list of its parents; higher is better.

        The default fits that node, and gives its BIC or AIC. The scores of `gmexp.plugin.search`
        are compiled, and may be returned in place of a function.
        """
        return fitted_score(self, columns, criterion)

    def lasso(self, columns: Columns) -> Lasso:
        """For `learn_structure`, where `directed` is False: a fit with a penalty on each edge.

        `gmexp.plugin.search` has the base class, and one each for numbers and for labels.
        """
        raise UnsupportedError(f"{type(self).__name__} has no `lasso` to learn a graph by")

    def write(self, graph: nx.Graph, weights: dict[Label, Any]) -> None:
        """Put fitted weights, by block, where `factors` will find them."""
        graph.graph["weights"] = weights

    @collector_paused()
    def build(self, graph: nx.Graph) -> Any:
        """The model of a graph, which is the family's own copy. Estimators' families replace it."""
        if self.estimators and type(self).factors is Family.factors:
            raise ModelError(f"the family {graph.graph['family']!r} needs a `build` method")
        check_graph(graph, self.directed)
        if is_template(graph):
            return ChainModel(self, graph)
        if isinstance(graph.graph.get(UNROLLED), nx.Graph):
            unrolled = Unrolled(self.regressions() if self.regressions else self)
            unrolled.check(graph)
            return compile_model(unrolled, graph)
        self.check(graph)
        return compile_model(self, graph)

    def save_model(self, model: Model, path: str | PathLike[str]) -> None:
        """Write one of this family's models, in the format that the suffix names."""
        if suffix(path) == native.SUFFIX or not isinstance(model, JointModel | ChainModel):
            save(path, model.describe().family, model.saved_content())
        else:
            from gmexp.formats.files import write_model

            write_model(model, path)

    def restore(self, content: Mapping[str, Any]) -> Any:
        """The model that was saved: a `graph`, or an `estimator` and `options`; and a `state`."""
        if "graph" in content:
            model = self.build(content["graph"])
        else:
            by_name = {estimator.__name__: estimator for estimator in self.estimators}
            model = by_name[content["estimator"]](**content["options"])
        if content["state"]:
            model.set_state(content["state"])
        return model


def save(path: str | PathLike[str], family: str, content: Mapping[str, Any]) -> None:
    """Write a `.gmexp` file. `gmexp.load` hands `content` to the `restore` of that family."""
    if suffix(path) != native.SUFFIX:
        raise ModelError(f"{path}: a {family} model can only be saved as {native.SUFFIX}")
    if "estimator" in content:
        known = registry.find(registry.FAMILIES, family).estimators
        if content["estimator"] not in [estimator.__name__ for estimator in known]:
            raise ModelError(f"the family {family!r} could not load a {content['estimator']}")
    native.write(path, family, content)
