"""TOML specifications: a graph and its attributes, how to fit it, and how its data is laid out."""

import re
import tomllib
from collections.abc import Collection
from typing import Any, NamedTuple

import networkx as nx

from gmexp._base import registry
from gmexp._base.errors import ModelError, listing, warn
from gmexp._base.types import Label, Scope
from gmexp.formats.tabular.cells import by_text
from gmexp.formats.text import Fault, decode, misspellings, nearest, shown
from gmexp.potentials.form import INTERVENTIONS
from gmexp.structure.template import STEP, is_template

from .columns import Columns
from .lags import read_lag, renamed
from .objects import check_name, check_table, keywords, prior, with_objects
from .values import label, restored

STRUCTURE = ("family", "directed", "nodes", "edges", "fit", "data")
TOP = "at the top"
FIT = ("prior", "method", "optimizer", "tol", "max_iter", "seed", "n_init", "n_jobs", "damping",
       "memory_limit")  # fmt: skip


class Keys(NamedTuple):
    """The attributes that a family reads, beside its options."""

    graph: Collection[str]
    node: Collection[str]
    edge: Collection[str]


def keys_of(family: Any) -> Keys | None:
    """What a family says that it reads. With None, its attributes are passed on as they are."""
    if family.attributes is None:
        return None
    graph, node, edge = (family.attributes.get(place, ()) for place in Keys._fields)
    if family.estimators:
        return Keys(graph, node, edge)
    if family.real:
        return Keys([*graph, "weights", "fitted_mean", INTERVENTIONS], node, edge)
    return Keys([*graph, "weights", INTERVENTIONS], list(dict.fromkeys([*node, "states"])), edge)


class Specification(NamedTuple):
    graph: nx.Graph
    fit: dict[str, Any]  # keywords of the model's `fit`
    columns: Columns


def read(content: bytes, encoding: str | None = None) -> Specification:
    document = _parsed(decode(content, encoding))
    name, family = _family(document)
    keys = keys_of(family)
    known = [*STRUCTURE, *family.options, *(keys.graph if keys else ["weights"])]
    if keys and not family.estimators:
        known.append("repeat")
        if document.get("repeat", STEP) != STEP:
            raise Fault("repeat", f'write repeat = "{STEP}" for a chain, or leave it out')
    for key in document:
        if keys or nearest(key, known, 0.8):
            check_name(key, known, TOP)
    columns = _columns(document.get("data", {}))
    graph = _graph(document, family, keys)
    attributes = {key: value for key, value in document.items() if key not in STRUCTURE}
    attributes = _attributes(attributes, "", columns.features or [], family)
    graph.graph.update(attributes, family=name)
    _read_scopes(graph.graph)
    fit = dict(check_table(document.get("fit", {}), FIT, "fit"))
    if fit and family.estimators:
        raise Fault("fit", f"a {name} model takes its options at the top of the file")
    if "prior" in fit:
        fit["prior"] = prior(fit["prior"], "fit.prior", graph)
    lags: dict[Any, Any] = {node: lag for node in graph if (lag := read_lag(node)) is not node}
    if is_template(graph):
        graph = renamed(graph, lags)
        if isinstance(fit.get("prior"), dict):
            fit["prior"] = {lags.get(node, node): own for node, own in fit["prior"].items()}
    elif meant := [node for node, (base, _) in lags.items() if base in graph]:
        advice = f'for a lag, write repeat = "{STEP}" at the top'
        warn(f"{meant[0]!r} is read as a variable of its own; {advice}", UserWarning)
    return Specification(graph, fit, columns)


def _parsed(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Fault(TOP, "lists or tables are nested too deeply") from None
    except ValueError as error:
        message, _, place = str(error).partition(" (at ")
    lines = text.split("\n")
    line = int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(text.splitlines())
    written = lines[line - 1].strip()
    if re.search("[\u2018\u2019\u201c\u201d\u201e]", written):
        message += '; use straight quotes (")'
    elif "\u00a0" in lines[line - 1]:
        message += "; it holds a no-break space"
    elif message == "Invalid value":
        message += "; text needs quotes, and true and false are in lower case"
    raise Fault(line, f"{shown(written)} is not TOML: {message[0].lower()}{message[1:]}")


def _family(document: dict[str, Any]) -> tuple[str, Any]:
    names = registry.names(registry.FAMILIES)
    if "family" not in document:
        for key in (key for key in document if nearest(key, ["family"])):
            check_name(key, ["family"], TOP)
        raise Fault(TOP, f"name the family, above any [table]: one of {listing(names, 50)}")
    check_name(document["family"], names, "family", "family")
    return document["family"], registry.find(registry.FAMILIES, document["family"])


def _columns(table: Any) -> Columns:
    table = dict(check_table(table, keywords(Columns), "data"))
    for key in ("features", "text"):
        if isinstance(table.get(key), str):
            table[key] = [table[key]]
    try:
        return Columns(**table)
    except ModelError as error:
        raise Fault("data", str(error)) from None


def _graph(document: dict[str, Any], family: Any, keys: Keys | None) -> nx.Graph:
    if "nodes" not in document and "edges" not in document:
        if family.estimators and family.directed is None:
            return nx.Graph([("previous", "current")], repeat=True)
        raise Fault(TOP, 'there is no graph; give edges = [["a", "b"]], above any [table]')
    directed = document.get("directed", bool(family.directed))
    if type(directed) is not bool or family.directed not in (None, directed):
        raise Fault("directed", f"{shown(directed)} does not suit {document['family']}")
    edges = [_edge(edge, k, keys, family) for k, edge in enumerate(_list(document, "edges"))]
    joined = dict.fromkeys(node for u, v, _ in edges for node in (u, v))
    nodes = _nodes(document.get("nodes", {}), joined, keys)
    if "edges" not in document:
        edges = [(u, v, {}) for v, given in nodes.items() for u in given.get("parents", ())]
    graph = nx.DiGraph() if directed else nx.Graph()
    graph.add_nodes_from(nodes if joined.keys() <= nodes.keys() else [*joined, *nodes])
    graph.add_edges_from(edges)
    bare = [str(node) for node in joined if node not in nodes]
    for node, meant in misspellings([node for node in nodes if node not in joined], bare):
        warn(f"no edge has the node {node!r}; did you mean {meant!r}?", UserWarning)
    labelled = {node for node, given in nodes.items() if given.keys() & {"states", "bins"}}
    if document.get("repeat") == STEP:  # a lag has its node's states
        labelled |= {u for u in graph if (lag := read_lag(u)) is not u and lag[0] in labelled}
    for node, given in nodes.items():
        inputs = given.get("parents", list(graph.pred[node]) if directed else [])
        if directed and set(inputs) != set(graph.pred[node]):
            found = list(graph.pred[node])
            raise Fault(f"nodes.{node}", f"its parents are {inputs}, but edges come from {found}")
        if not family.estimators:  # in a joint model, a discrete parent is no input of a kernel
            inputs = [u for u in inputs if u not in labelled]
        graph.nodes[node].update(_attributes(given, f"nodes.{node}", inputs, family))
    return graph


def _attributes(
    table: dict[str, Any], place: str, inputs: list[Any], family: Any
) -> dict[str, Any]:
    values = {key: restored(value, f"{place}.{key}".lstrip(".")) for key, value in table.items()}
    return with_objects(values, place, inputs, not family.estimators)


def _edge(edge: Any, k: int, keys: Keys | None, family: Any) -> tuple[Label, Label, dict[str, Any]]:
    place = f"edges[{k}]"
    attributes: Any
    match edge:
        case [u, v]:
            attributes = {}
        case [u, v, dict() as attributes] | {"from": u, "to": v, **attributes}:
            check_table(attributes, keys and keys.edge, place)
        case _:
            forms = '["a", "b"], or ["a", "b", {key = value}]'
            raise Fault(place, f"{shown(edge)} is not an edge; write {forms}")
    try:
        attributes = _attributes(attributes, place, [], family)
    except Fault as fault:  # a plugin may mean something else by an edge's `kernel`
        warn(f"{place} is passed on as it is written: {fault.args[-1]}", UserWarning)
    return label(u, place), label(v, place), attributes


def _nodes(given: Any, joined: Collection[Label], keys: Keys | None) -> dict[Label, dict[str, Any]]:
    """From tables by name; or from a list of names, or of tables that each have a `name`."""
    if isinstance(given, dict):
        labels = by_text(joined)  # a key is always text, and the node may be a number
        entries = [(labels.get(key, key), table) for key, table in given.items()]
    else:
        tables = [
            t if isinstance(t, dict) else {"name": t} for t in _list({"nodes": given}, "nodes")
        ]
        if any("name" not in table for table in tables):
            raise Fault("nodes", "each [[nodes]] needs a name")
        entries = [(label(table.pop("name"), "nodes"), table) for table in tables]
    nodes = {}
    for node, table in entries:
        place = f"nodes.{node}"
        if node in nodes:
            raise Fault(place, "this node is given twice")
        if isinstance(table, dict) and "edges" in table:
            raise Fault(place, "edges belongs at the top of the file, above any [table]")
        nodes[node] = check_table(table, keys and keys.node, place)
        for key in table.keys() & {"states", "parents"}:
            table[key] = [label(item, f"{place}.{key}") for item in _list(table, key, place)]
    return nodes


def _read_scopes(attributes: dict[str, Any]) -> None:
    """TOML's keys are text, so a dict by scope is written as a list of tables."""
    if "log_potentials" in attributes:
        attributes["log_potentials"] = _by_scope(attributes, "log_potentials", "")
    if isinstance(features := attributes.get("features"), dict):
        attributes["features"] = {name: _by_scope(features, name, "features") for name in features}
    if isinstance(attributes.get("cliques"), list):
        attributes["cliques"] = [label(scope, "cliques") for scope in attributes["cliques"]]
    if isinstance(held := attributes.get(INTERVENTIONS), dict):
        attributes[INTERVENTIONS] = {v: label(x, INTERVENTIONS) for v, x in held.items()}
    if isinstance(attributes.get("allowed"), list):  # TOML has no None, so a first label is alone
        pairs = label(attributes["allowed"], "allowed")
        attributes["allowed"] = [
            (None, *p) if type(p) is tuple and len(p) == 1 else p for p in pairs
        ]


def _by_scope(owner: dict[str, Any], key: str, place: str) -> dict[Scope, Any]:
    entries = [owner[key]] if isinstance(owner[key], dict) else _list(owner, key, place)
    tables = {}
    for k, entry in enumerate(entries):
        here = f"{place}.{key}[{k}]".lstrip(".")
        check_table(entry, ("scope", "scopes", "table"), here)
        if "table" not in entry or ("scope" in entry) == ("scopes" in entry):
            raise Fault(here, "give a table, and either its scope or a list of scopes")
        for written in _list(entry, "scopes", here) if "scopes" in entry else [entry["scope"]]:
            scope = label(written if isinstance(written, list) else [written], here)
            if scope in tables:
                raise Fault(here, f"the scope {shown(written)} already has a table")
            tables[scope] = entry["table"]
    return tables


def _list(table: dict[str, Any], key: str, place: str = "") -> list[Any]:
    value = table.get(key, [])
    if not isinstance(value, list):
        raise Fault(f"{place}.{key}".lstrip("."), f"a list belongs here, not {shown(value)}")
    return value
