"""Each main call at a usual size and at ten times that: how its time and memory grow."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

import gmexp
from gmexp import arrays
from gmexp.kernels import RBF
from gmexp_plugins.gp import GPClassifier, GPRegressor
from gmexp_plugins.hmm import HMM
from gmexp_plugins.kernel_crf import ChainCRF, GraphCRF
from gmexp_plugins.mixed_dag import BayesianNetworkClassifier
from harness import DATA, duration, isolated, main, peak_memory, row, table, timed

RNG = np.random.default_rng(0)
TEN_STEPS = {"tol": 0, "max_iter": 10}


def tree(n):
    graph = nx.DiGraph((int(RNG.integers(v)), v) for v in range(1, n))
    for v, node in graph.nodes.items():
        node.update(states=[0, 1, 2], cpd=RNG.dirichlet(np.ones(3), 3 if v else None))
    return graph


def alarm(n):
    model = gmexp.load(DATA / "bif" / "alarm.bif")
    frame = model.sample(n, seed=0)
    return model, pd.DataFrame({v: frame[v].mask(RNG.random(n) < 0.2) for v in frame})


def compile_and_infer(n):
    graph = tree(n)
    return lambda: gmexp.compile(graph, "discrete_dag").infer({0: 1}).marginals()


def save_and_load(n, suffix):
    model, folder = gmexp.compile(tree(n), "discrete_dag"), tempfile.TemporaryDirectory()
    return lambda: (model.save(path := Path(folder.name, f"tree{suffix}")), gmexp.load(path))


def on_rows(n, call):
    model, rows = alarm(n)
    return lambda: getattr(model, call)(rows)


def sample(n):
    model, _ = alarm(1)
    return lambda: model.sample(n, seed=0)


def read_data(n):
    (model, rows), folder = alarm(n), tempfile.TemporaryDirectory()
    rows.to_csv(Path(folder.name, "rows.csv"), index=False)
    return lambda: gmexp.formats.read_data(Path(folder.name, "rows.csv"), model=model)


def noisy_or(n, fit):
    graph = nx.DiGraph((u, "y", {"strength": RNG.uniform(0.1, 0.9)}) for u in range(n))
    nx.set_node_attributes(graph, [0, 1], "states")
    nx.set_node_attributes(graph, dict.fromkeys(range(n), (1 - 1 / n, 1 / n)), "cpd")
    graph.nodes["y"].update(noisy="or", leak=0.01)
    if not fit:
        return lambda: gmexp.compile(graph, "discrete_dag").infer({"y": 1}).marginals()
    rows = gmexp.compile(graph, "discrete_dag").sample(1000, seed=0)
    rows = rows.mask(RNG.random(rows.shape) < 0.1)
    return lambda: gmexp.compile(graph, "discrete_dag").fit(rows, **TEN_STEPS)


def gaussian_em(n):
    frame = pd.DataFrame(RNG.normal(size=(n, 20)).cumsum(axis=1)).mask(RNG.random((n, 20)) < 0.1)
    graph = nx.path_graph(20, nx.DiGraph)
    return lambda: gmexp.compile(graph, "gaussian_dag").fit(frame, **TEN_STEPS)


def sequences(n):
    X = RNG.normal(size=(n // 20, 20, 10))
    return list(X), list(X[..., :5].argmax(axis=2))


def chain_crf(n, **options):
    data = sequences(n)
    return lambda: ChainCRF(**options, **TEN_STEPS).fit(*data).predict(data[0])


def graph_crf(n):
    data = sequences(n)
    return lambda: GraphCRF(graph=nx.ladder_graph(10), **TEN_STEPS).fit(*data).predict(data[0])


def hmm(n):
    X = [RNG.normal(size=(n, 2))]
    return lambda: HMM(8, n_init=1, **TEN_STEPS).fit(X).predict(X)


def gp(n, kind, **options):
    X = RNG.normal(size=(n, 5))
    y = X[:, :3].argmax(axis=1)
    return lambda: kind(RBF(2.0), optimize=False, **options).fit(X, y).predict(X[:1000])


def several_outputs(n):
    X = RNG.normal(size=(n, 2))
    Y = np.sin(X @ RNG.normal(size=(2, 3))) + RNG.normal(0, 0.1, (n, 3))
    return lambda: GPRegressor(RBF(), optimize=False).fit(X, Y).predict(X[:100])


def ask(n, question):
    model = gmexp.compile(tree(n), "discrete_dag")
    findings = dict.fromkeys(range(n - 1, n // 2, -10), 1)
    return lambda: question(model.infer(findings))


def best_labelling(n, method):
    pixels = np.arange(n).reshape(-1, 10 if method == "toulbar2" else 500)
    edges = np.r_[
        np.c_[pixels[:, :-1].ravel(), pixels[:, 1:].ravel()],
        np.c_[pixels[:-1].ravel(), pixels[1:].ravel()],
    ]
    unary = RNG.normal(size=(n, 2))
    return lambda: arrays.infer(unary, np.eye(2) / 2, edges, method=method).mode()


def patients(n, missing=0.0, **weight):
    """A mixed network with a label, two numbers, a logistic node and a count; and its rows."""
    rows = pd.DataFrame({"sex": RNG.choice(["f", "m"], n), "age": RNG.normal(size=n)})
    rows["weight"] = RNG.normal((rows.sex == "m") + rows.age)
    rows["risk"] = RNG.logistic(rows.weight) > 0
    rows["visits"] = RNG.poisson(np.exp(rows.age / 2))
    rows["sex"] = rows["sex"].mask(RNG.random(n) < missing)
    graph = nx.DiGraph(
        [("sex", "weight"), ("age", "weight"), ("weight", "risk"), ("age", "visits")]
    )
    graph.add_node("visits", likelihood="poisson")
    graph.add_node("weight", **weight)
    return graph, rows


def mixed_fit(n, **options):
    graph, rows = patients(n, **options)
    return lambda: gmexp.compile(graph, "mixed_dag").fit(rows, max_iter=10)


def on_patients(n, call):
    graph, rows = patients(n, missing=0.2)
    model = gmexp.compile(graph, "mixed_dag").fit(rows.dropna()[:1000])
    return lambda: call(model, rows)


def summary(n):
    graph, rows = patients(n)
    return lambda: gmexp.compile(graph, "mixed_dag").fit(rows).summary()


def mixed_tree(n):
    """A chain of labels, each the parent of an observed number."""
    graph = nx.path_graph(n, nx.DiGraph)
    graph.add_nodes_from(range(n), states=[0, 1], cpd=[[0.9, 0.1], [0.2, 0.8]])
    graph.add_node(0, cpd=[0.5, 0.5])
    graph.add_nodes_from((f"y{v}" for v in range(n)), intercept=[0, 1], variance=1)
    graph.add_edges_from((v, f"y{v}") for v in range(n))
    evidence = {f"y{v}": RNG.normal() for v in range(n)}
    return lambda: gmexp.compile(graph, "mixed_dag").infer(evidence).marginals()


def on_series(n, call, hidden_label=False):
    step = nx.DiGraph([(("x", -1), "x"), ("x", "y")])
    if hidden_label:
        step.add_node("x", states=[0, 1], cpd=[[0.9, 0.1], [0.2, 0.8]])
        step.add_node(("x", -1), cpd=[0.5, 0.5])
        step.add_node("y", intercept=[0, 2], variance=[1, 1])
    else:
        step.add_nodes_from(list(step), intercept=0, variance=1)
        nx.set_edge_attributes(step, 0.9, "weight")
    model = gmexp.compile(gmexp.chain(step), "mixed_dag" if hidden_label else "gaussian_dag")
    steps = pd.DataFrame({"y": RNG.normal(size=n)}).mask(RNG.random((n, 1)) < 0.1)
    return lambda: call(model, steps)


def refit(model, steps):
    return gmexp.compile(model.graph).fit(steps, n_init=1, **TEN_STEPS)


def one_by_one(model, steps):
    tracker = model.online("x")
    for y in steps["y"]:
        tracker.update({"y": y})


def search_rows(n_rows, call=gmexp.learn_structure, **options):
    rows = alarm(1)[0].sample(n_rows, seed=0)
    return lambda: call(rows, "discrete_dag", **options)


def search_columns(n, family, **options):
    """2,000 rows from a random tree."""
    if family.startswith("discrete"):
        rows = gmexp.compile(tree(n), "discrete_dag").sample(2000, seed=0)
    else:
        rows = RNG.normal(size=(2000, n))
        for v in range(1, n):
            rows[:, v] += 0.7 * rows[:, RNG.integers(v)]
        rows = pd.DataFrame(rows)
    if family == "mixed_dag":
        rows = rows.apply(lambda column: column > 0 if column.name % 3 == 0 else column)
    return lambda: gmexp.learn_structure(rows, family, **options)


def search_with_missing_values(n):
    rows = gmexp.load(DATA / "bif" / "asia.bif").sample(n, seed=0)
    rows = rows.mask(RNG.random(rows.shape) < 0.2)
    return lambda: gmexp.learn_structure(rows, "discrete_dag")


def classifier(n):
    X = alarm(1)[0].sample(n, seed=0)
    y = X.pop("BP")
    return lambda: BayesianNetworkClassifier("tan").fit(X, y).predict_proba(X)


def torch_crf(n):
    import torch

    from gmexp.torch import CRF

    emissions, layer = torch.randn(n // 32, 32, 9, requires_grad=True), CRF(9)
    return lambda: layer(emissions, emissions.argmax(2)).backward()


# What is done, what is counted, the usual count, and how to set it up.
NETWORKS = [
    ("`compile`, all marginals of a tree", "nodes", 10_000, compile_and_infer),
    ("`save`, `load`: `.gmexp`", "nodes", 5_000, partial(save_and_load, suffix=".gmexp")),
    ("`save`, `load`: BIF", "nodes", 5_000, partial(save_and_load, suffix=".bif")),
    ("`log_prob`, with missing values", "rows", 100_000, partial(on_rows, call="log_prob")),
    ("`impute`", "rows", 100_000, partial(on_rows, call="impute")),
    ("`sample`", "rows", 100_000, sample),
    ("`read_data`", "rows", 20_000, read_data),
    ("All marginals of a noisy-OR", "parents", 200, partial(noisy_or, fit=False)),
    ("Its EM on 1,000 rows", "parents", 200, partial(noisy_or, fit=True)),
    ("Gaussian EM", "rows", 20_000, gaussian_em),
]
QUESTIONS = [
    (name, "nodes", 1000, partial(ask, question=question))
    for name, question in {
        "`mode` of five variables": lambda posterior: posterior.mode(*range(5)),
        "`modes(10)`": lambda posterior: posterior.modes(10),
        "`entropy`": lambda posterior: posterior.entropy(),
        "`mutual_information`": lambda posterior: posterior.mutual_information(0),
        "`finding_effects`": lambda posterior: posterior.finding_effects(0),
        "`sensitivity`": lambda posterior: posterior.sensitivity(0, 1),
    }.items()
] + [
    ("`graph_cut`", "pixels", 250_000, partial(best_labelling, method="graph_cut")),
    ("`toulbar2`, on a strip", "pixels", 1000, partial(best_labelling, method="toulbar2")),
]
MIXED = [
    ("A mixed network's `fit` and `summary`", "rows", 100_000, summary),
    ("Its EM", "rows", 20_000, partial(mixed_fit, missing=0.2)),
    ("With a kernel node", "rows", 10_000, partial(mixed_fit, kernel=RBF(), n_inducing=20)),
    ("Its `log_prob`", "rows", 100_000, partial(on_patients, call=lambda m, X: m.log_prob(X))),
    ("Its `impute`", "rows", 100_000, partial(on_patients, call=lambda m, X: m.impute(X))),
    ("Its `sample`", "rows", 100_000, partial(on_patients, call=lambda m, X: m.sample(len(X)))),
    ("`compile`, all marginals of a mixed tree", "labels", 500, mixed_tree),
]
SERIES = [
    (name, "steps", n, partial(on_series, call=call, hidden_label=hidden_label))
    for name, n, call, hidden_label in [
        ("Kalman `filter`", 200_000, lambda m, steps: m.filter(steps, "x"), False),
        ("Kalman `smooth`", 200_000, lambda m, steps: m.smooth(steps, "x"), False),
        (
            "Kalman `forecast`",
            200_000,
            lambda m, steps: m.forecast(steps, "x", len(steps)),
            False,
        ),
        ("Kalman `fit`", 20_000, refit, False),
        ("Regimes: `smooth`", 200_000, lambda m, steps: m.smooth(steps, "x"), True),
        ("Regimes: `impute`", 20_000, lambda m, steps: m.impute(steps), True),
        ("Regimes: `fit`", 20_000, refit, True),
        ("Regimes: `sample`", 10_000, lambda m, steps: m.sample(len(steps)), True),
        (
            "`filter`, 1,000 particles",
            200,
            lambda m, steps: m.filter(steps, "x", particles=1000),
            False,
        ),
        ("`online`, row by row", 300, one_by_one, False),
        ("`unroll`", 1000, lambda m, steps: m.unroll(len(steps)), False),
    ]
]
SEARCHES = [
    ("`learn_structure`: discrete DAG", "rows", 10_000, search_rows),
    ("With missing values", "rows", 2000, search_with_missing_values),
    ("`edge_strengths(n=10)`", "rows", 2000, partial(search_rows, call=gmexp.edge_strengths, n=10)),
    *(
        (f"`learn_structure`: `{family}`", "columns", n, partial(search_columns, family=family))
        for family, n in {
            "discrete_dag": 30,
            "gaussian_dag": 30,
            "mixed_dag": 10,
            "discrete_mrf": 10,
            "gaussian_mrf": 50,
        }.items()
    ),
    ("`BayesianNetworkClassifier`", "rows", 20_000, classifier),
]
ESTIMATORS = [
    ("`ChainCRF`", "tokens", 100_000, chain_crf),
    (
        "With 200 inducing points",
        "tokens",
        20_000,
        partial(chain_crf, kernel=RBF(3.0), n_inducing=200),
    ),
    ("`GraphCRF`", "nodes", 2_000, graph_crf),
    ("`torch.CRF`, loss and gradient", "tokens", 32_000, torch_crf),
    ("`HMM`", "steps", 100_000, hmm),
    ("`GPRegressor`, exact", "rows", 800, partial(gp, kind=GPRegressor)),
    ("With three outputs", "rows", 200, several_outputs),
    ("With 200 inducing points", "rows", 20_000, partial(gp, kind=GPRegressor, n_inducing=200)),
    (
        "`GPClassifier`, 100 inducing points",
        "rows",
        10_000,
        partial(gp, kind=GPClassifier, n_inducing=100),
    ),
]
PARTS = {
    "networks": NETWORKS,
    "questions": QUESTIONS,
    "mixed": MIXED,
    "series": SERIES,
    "searches": SEARCHES,
    "estimators": ESTIMATORS,
}


def measure(part, number):
    """The time at the usual size; then the time and the added memory at ten times that."""
    warnings.simplefilter("ignore", gmexp.ConvergenceWarning)
    *_, n, prepare = PARTS[part][number]
    short, _ = timed(prepare(n), 3, 2)
    work = prepare(10 * n)
    before, peak, (long, _) = peak_memory(lambda: timed(work, 1))
    return short, long if long > 1 else min(long, timed(work, 2, 1)[0]), peak - before


def growth(part):
    table(part.title(), "Call", "Size", "Time", "At ten times", "Ratio", "Added memory there")
    for number, (name, unit, n, _) in enumerate(PARTS[part]):
        short, long, memory = isolated(measure, part, number)
        ratio, added = f"{long / short:.1f}", f"{memory / 1e6:.0f} MB"
        row(name, f"{n:,} {unit}", duration(short), duration(long), ratio, added)


if __name__ == "__main__":
    main([])
    for part in sys.argv[1:] or PARTS:
        growth(part)
