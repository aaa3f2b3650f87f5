"""The ways to get a model."""

from os import PathLike
from typing import Any

import networkx as nx

from gmexp._base import registry
from gmexp._base.collector import collector_paused
from gmexp._base.errors import ModelError, listing
from gmexp.formats import native
from gmexp.formats.disk import suffix
from gmexp.models.joint import pack_graph
from gmexp.plugin.attributes import warn_of_ignored
from gmexp.structure.graphs import copy_graph
from gmexp.structure.template import STEP, complete, is_template


def compile(graph: nx.Graph, family: str | None = None, **options: Any) -> Any:
    """The model that a networkx graph describes. The graph is not changed, and is not kept.

    `family` and the family's options may instead be attributes in `graph.graph`.
    """
    if not isinstance(graph, nx.Graph) or graph.is_multigraph():
        raise ModelError(f"a model needs a networkx Graph or DiGraph, not a {type(graph).__name__}")
    holder = nx.Graph()  # options may be arrays too, which the caller may go on to change
    holder.graph.update(options)
    with collector_paused():
        return _build(copy_graph(graph), family, copy_graph(holder).graph if options else {})


def load(path: str | PathLike[str], *, encoding: str | None = None) -> Any:
    """The model in a file, whose suffix gives its format.

    `encoding` is that of a text file, such as "cp1252". The default is UTF-8, or what an XML file
    declares. A `.gmexp` file is not text, and needs none.
    """
    if suffix(path) == native.SUFFIX:
        return native.read(path)
    from gmexp.formats.files import read_graph

    graph = read_graph(path, encoding)
    try:
        return _build(graph, None, {})
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def families() -> list[str]:
    """The names that `compile` takes."""
    return registry.names(registry.FAMILIES)


def methods() -> list[str]:
    """The names that `method=` takes."""
    return registry.names(registry.METHODS)


def chain(graph: nx.Graph | None = None) -> nx.Graph:
    """The template of a chain of any length, for `compile`. The graph is not changed.

    `graph` is one step, in which a node `(v, -k)` is `v`, k steps earlier. With none, it is the two
    neighbouring labels that the families `hmm` and `kernel_crf` repeat.
    """
    if graph is None:
        return nx.Graph([("previous", "current")], repeat=True)
    if not isinstance(graph, nx.Graph) or graph.is_multigraph():
        raise ModelError(f"a step is a networkx Graph or DiGraph, not a {type(graph).__name__}")
    template = copy_graph(graph)
    template.graph["repeat"] = STEP
    complete(template)
    return template


def _build(graph: nx.Graph, name: str | None, options: dict[str, Any]) -> Any:
    name = graph.graph.get("family") if name is None else name
    if name is None:
        raise ModelError(f"name the model's family: one of {listing(families(), 50)}")
    family = registry.find(registry.FAMILIES, name)()
    if family.estimators and is_template(graph):
        raise ModelError(
            f"{name} does not repeat a step's graph; use a joint family, such as mixed_dag"
        )
    for option in options:
        if option not in family.options:
            known = f"its options are {listing(family.options, 50)}" if family.options else ""
            raise ModelError(f"{name} has no option {option!r}; {known or 'it takes none'}")
    graph.graph.update(options, family=name)
    warn_of_ignored(family, graph)
    pack_graph(model := family.build(graph))
    return model
