"""What comes before any inference: importing, reading a CSV file, and compiling a large graph."""

import gc
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

import gmexp
from harness import DATA, duration, main, row, table, timed


def imports() -> None:
    def python(*arguments: str) -> float:
        command = [sys.executable, *arguments]
        return timed(lambda: subprocess.run(command, check=True, capture_output=True))[0]

    table("A fresh process", "task", "time", "times importing NumPy, pandas and networkx")
    base = python("-c", "import numpy, pandas, networkx")
    alarm = str(DATA / "bif" / "alarm.bif")
    tasks = {
        "`gmexp --help`": ("-m", "gmexp", "--help"),
        "`import gmexp`": ("-c", "import gmexp"),
        "`import numpy, pandas, networkx, gmexp`": ("-c", "import numpy, pandas, networkx, gmexp"),
        "`from gmexp import *`": ("-c", "from gmexp import *"),
        "`gmexp infer alarm.bif`": ("-m", "gmexp", "infer", alarm),
    }
    for name, arguments in tasks.items():
        seconds = python(*arguments)
        row(name, duration(seconds), f"{seconds / base:.2f}")


def clean_tables(n: int) -> dict[str, tuple[pd.DataFrame, Any]]:
    """Each table, and the model to read it with, if any."""
    rng, alarm = np.random.default_rng(0), gmexp.load(DATA / "bif" / "alarm.bif")
    labels = alarm.sample(n, seed=0).rename_axis(columns=None)
    reals = pd.DataFrame(rng.normal(size=(n, 10)), columns=list("abcdefghij"))
    survey = pd.DataFrame(
        {
            "id": np.arange(n),
            "age": rng.integers(18, 90, n),
            "town": rng.choice(["Leeds", "York, North", "St Albans"], n),
            "income": rng.lognormal(10, 1, n).round(2),
            "score": np.where(rng.random(n) < 0.1, np.nan, rng.random(n).round(3)),
        }
    )
    wide = pd.DataFrame(rng.normal(size=(300, 2000))).add_prefix("v")
    ids = [f"u{number:x}" for number in rng.integers(2**40, size=n)]
    return {
        "37 labels, with a model": (labels, alarm),
        "10 reals, in full": (reals, None),
        "10 reals, to four places": (reals.round(4), None),
        "a survey, with quotes and missing values": (survey, None),
        "1,000 rows of it": (survey[:1000], None),
        "10 integers": (pd.DataFrame(rng.integers(1000, size=(n, 10))).add_prefix("v"), None),
        "300 rows of 2,000 reals": (wide.round(3), None),
        "300 rows of 2,000 labels": (wide.map(lambda x: "AA" if x > 0 else "AB"), None),
        "a unique text and a real": (reals[["a"]].round(2).assign(id=ids), None),
        "protein, 45,730 rows": (pd.read_csv(DATA / "tables" / "protein.csv.gz"), None),
    }


def csv() -> None:
    table("`read_data`, 100,000 rows", "columns", "gmexp", "pandas", "times pandas", "cells differ")
    for name, (frame, model) in clean_tables(100_000).items():
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(path := Path(folder, "rows.csv"), index=False)
            seconds, found = timed(partial(gmexp.formats.read_data, path, model=model))
            settings = [{}, {"dtype": "category"}] if model else [{}]
            theirs = min(timed(partial(pd.read_csv, path, **each))[0] for each in settings)
        wrong = (found.astype(object).ne(frame.astype(object)) & frame.notna()).sum().sum()
        wrong += (found.notna() & frame.isna()).sum().sum()
        row(name, duration(seconds), duration(theirs), f"{seconds / theirs:.2f}", wrong)


def tree(n: int, family: str) -> nx.DiGraph:
    rng = np.random.default_rng(0)
    graph = nx.DiGraph((int(rng.integers(v)), v) for v in range(1, n))
    if family == "gaussian_dag":
        nx.set_edge_attributes(graph, {edge: rng.uniform(-1, 1) for edge in graph.edges}, "weight")
    for v, node in graph.nodes.items():
        if family == "gaussian_dag":
            node.update(intercept=rng.normal(), variance=rng.uniform(0.5, 2))
        else:
            node.update(states=[0, 1, 2], cpd=rng.dirichlet(np.ones(3), 3 if v else None))
    return graph


def named_tree(n: int, family: str) -> nx.Graph:
    """Text for names, and 2 to 5 named states whose tables are nested lists."""
    rng, graph = np.random.default_rng(0), nx.DiGraph() if "dag" in family else nx.Graph()
    names, counts = [f"node {v}" for v in range(n)], rng.integers(2, 6, n).tolist()
    for v, name in enumerate(names):
        parents = [int(rng.integers(v))] if v else []
        graph.add_node(name)
        graph.add_edges_from((names[u], name) for u in parents)
        if "discrete" in family:
            cells = rng.dirichlet(np.ones(counts[v]), [counts[u] for u in parents]).tolist()
            graph.nodes[name]["states"] = ["none", "low", "middle", "high", "all"][: counts[v]]
            if family == "discrete_dag":
                graph.nodes[name]["cpd"] = cells
            else:
                scope = (*(names[u] for u in parents), name)
                graph.graph.setdefault("log_potentials", {})[scope] = cells
    if family == "gaussian_mrf":
        nx.set_edge_attributes(graph, {e: rng.uniform(-1, 1) for e in graph.edges}, "precision")
        for name, node in graph.nodes.items():
            node.update(h=rng.normal(), precision=graph.degree(name) + 1.0)
    return graph


def compile_and_ask(graph: nx.Graph, family: str) -> tuple[Any, Any]:
    first, *_, last = graph
    model, value = gmexp.compile(graph, family), graph.nodes[last].get("states", [0, 1])[1]
    return model, model.infer({last: value}).marginal(first)


def trees(n: int = 100_000) -> None:
    columns = "`compile` and a query", "`graph.copy()`", "ratio", "bytes kept a node", "at the peak"
    table(f"A tree of {n:,} nodes", "family", *columns)
    cases = [(tree, family, family) for family in ("discrete_dag", "gaussian_dag")]
    named = "discrete_dag", "discrete_mrf", "gaussian_mrf"
    cases += [(named_tree, family, f"{family}, with names") for family in named]
    for make, family, name in cases:
        graph = make(n, family)
        seconds, copying = timed(partial(compile_and_ask, graph, family))[0], timed(graph.copy)[0]
        tracemalloc.start()
        answer = compile_and_ask(graph, family)
        gc.collect()
        sizes = [size // len(graph) for size in tracemalloc.get_traced_memory()]
        tracemalloc.stop()
        del answer
        row(name, duration(seconds), duration(copying), f"{seconds / copying:.1f}", *sizes)


if __name__ == "__main__":
    main(["pandas", "networkx"], imports, csv, trees)
