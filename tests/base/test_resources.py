"""Threads and memory stay within what the process is allowed, and excess is refused at once."""

import os

import joblib
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import gmexp
from gmexp import priors
from gmexp._base import cgroups, memory, threads

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it with the lines of /proc/self/cgroup, the mounts, and the groups' files."""

    def build(groups, mounts, files):
        lines = [f"1 0 0:1 {root} {tmp_path / at} rw - {kind}" for root, at, kind in mounts]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        threads._core_limits.cache_clear()

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(threads, "_cores", lambda: 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads._core_limits.cache_clear()
    yield build
    threads._core_limits.cache_clear()


@pytest.fixture
def small_machine(machine):
    machine("0::/", [("/", "v2", "cgroup2 cgroup2 rw")], {"v2/memory.max": GIB})


def test_a_limit_on_an_ancestor_holds_in_version_2(machine):
    files = {"v2/a/memory.max": GIB, "v2/a/b/memory.max": "max", "v2/other/memory.max": 1}
    files |= {"v2/a/cpu.max": "250000 100000", "v2/a/b/cpu.max": "max 100000"}
    machine("0::/a/b", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert memory.usable_memory() == 0.75 * GIB
    assert [threads.count_threads(n) for n in (None, -1, -2, 8)] == [3, 3, 2, 8]


def test_a_container_sees_only_part_of_a_version_1_tree(machine):
    mounts = [
        ("/docker/x", "mem", "cgroup cgroup rw,memory"),
        ("/docker/x", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
    ]
    files = {"mem/memory.limit_in_bytes": 2**63 - 4096, "mem/job/memory.limit_in_bytes": GIB // 2}
    for group, quota in ("cpu", 50000), ("cpu/job", -1):
        files |= {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100000}
    machine("4:memory:/docker/x/job\n2:cpu,cpuacct:/docker/x/job\n0::/", mounts, files)
    assert (memory.usable_memory(), threads.count_threads(None)) == (0.375 * GIB, 1)


@pytest.mark.parametrize(
    ("text", "count"), [("3", 3), ("2,1", 2), ("99", 16), ("0", 16), ("x", 16)]
)
def test_omp_num_threads_is_the_default(machine, monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert (threads.count_threads(None), threads.count_threads(5)) == (count, 5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["threading", "multiprocessing"][: 1 + hasattr(os, "fork")])
def test_a_joblib_worker_takes_one_thread(machine, backend):
    calls = [joblib.delayed(threads.count_threads)(None)] * 2
    assert joblib.Parallel(2, backend=backend)(calls) == [1, 1]
    assert joblib.Parallel(1, backend=backend)(calls) == [16, 16]


def fitted(family):
    graph = nx.DiGraph(["ab"]) if family.endswith("dag") else nx.Graph(["ab"])
    return gmexp.compile(graph, family).fit({"a": [0, 1, 1, 0, 1], "b": [0, 1, 0, 1, 1]})


def chain(n, k=2):
    graph = nx.path_graph(n)
    nx.set_node_attributes(graph, dict.fromkeys(graph, range(k)), "states")
    graph.graph["log_potentials"] = dict.fromkeys(graph.edges, np.eye(k))
    return gmexp.compile(graph, "discrete_mrf")


@pytest.mark.parametrize("n", [10**9, np.int64(2**62), 10**400])
def test_a_huge_sample_is_refused(small_machine, n):
    kinds = [f"{a}_{b}" for a in ("discrete", "gaussian") for b in ("dag", "mrf")]
    sources = [each for kind in kinds for each in (fitted(kind), fitted(kind).infer())]
    sources += [chain(3).infer(method=method) for method in ("gibbs", "mini_bucket")]
    sources += [priors.Dirichlet([1, 1]), priors.Normal(), priors.NormalGamma()]
    sources += [priors.NormalWishart(), priors.NormalWishart().precision]
    for source in sources:
        with pytest.raises(gmexp.TooLargeError, match="a sample of"):
            source.sample(n)


@pytest.mark.parametrize("method", ["exact", "mini_bucket", "mean_field"])
@pytest.mark.parametrize("n", [27, 700])
def test_a_huge_joint_marginal_is_refused(small_machine, method, n):
    with pytest.raises(gmexp.TooLargeError, match="joint marginal"):
        chain(n).infer(method=method).marginal(*range(n))


def vast(*shape):
    return np.broadcast_to(0.0, shape)


def two_nodes(k):
    return gmexp.compile(nx.DiGraph(["ab"]), "discrete_dag").fit({"a": range(k), "b": range(k)})


def many_states(method):
    model = gmexp.compile(nx.DiGraph(["ab"]), "discrete_dag")
    model.fit({"a": np.zeros(2000, int), "b": pd.Categorical(range(2000))})
    model.predict_proba(pd.DataFrame({"a": np.zeros(10**5, int)}), "b", method=method)


@pytest.mark.parametrize(
    "work",
    [
        lambda: two_nodes(40_000),
        lambda: two_nodes(10_000),
        lambda: many_states("exact"),
        lambda: many_states("bp"),
        lambda: chain(3).log_partition(vast(10**9, 8)),
        lambda: chain(3).infer(method="gibbs", n_chains=10**12),
        lambda: chain(3).infer(method="mini_bucket", n_samples=10**12),
        lambda: gmexp.compile(nx.Graph(["ab"], table=vast(40_000, 40_000)), "discrete_mrf"),
        lambda: gmexp.arrays.infer(vast(3, 40_000), vast(40_000, 40_000)),
        lambda: gmexp.arrays.infer(vast(10**10, 2), vast(2, 2)),
        lambda: gmexp.arrays.infer(vast(10**4, 3, 100), vast(10**4, 2, 100, 100)),
        lambda: gmexp.arrays.infer(vast(10**4, 2, 100), vast(100, 100), [(0, 1)]),
    ],
)
def test_work_that_cannot_fit_is_refused(small_machine, work):
    with pytest.raises(gmexp.TooLargeError):
        work()


def test_memory_limit_cannot_allow_more_than_there_is(small_machine):
    edges = list(nx.complete_graph(30).edges)
    with pytest.raises(gmexp.TooLargeError, match="available"):
        gmexp.arrays.infer(np.zeros((30, 2)), np.eye(2), edges, memory_limit=1e15)


def test_more_parents_than_an_array_has_axes():
    graph = nx.DiGraph((parent, "y") for parent in range(70))
    with pytest.raises(gmexp.TooLargeError, match="71 variables"):
        gmexp.compile(graph, "discrete_dag").fit(dict.fromkeys(graph, (0, 0)))
    nx.set_node_attributes(graph, dict.fromkeys(graph, (0,)), "states")
    cpd = pd.Series([1.0], pd.MultiIndex.from_tuples([(0,) * 71]))
    graph.nodes["y"].update(parents=list(range(70)), cpd=cpd)
    with pytest.raises(gmexp.TooLargeError, match="71 variables"):
        gmexp.compile(graph, "discrete_dag")


def test_as_many_variables_as_an_array_has_axes():
    graph, prior = nx.DiGraph((parent, "y") for parent in range(63)), priors.Dirichlet()
    rows = dict.fromkeys(graph, (0, 0, 0)) | {"y": (0, 1, 1)}
    for _ in range(2):
        prior = gmexp.compile(graph, "discrete_dag").fit(rows, prior=prior).posterior_
    assert prior["y"].alpha.ravel().tolist() == [3, 5]


def test_the_budget_of_an_exact_mini_bucket_run_does_not_limit_its_joint_marginals():
    stay = (1 + np.tanh(0.5) ** 5) / 4  # five steps along a symmetric chain
    for limit in (200, 400, 1000, 10**4):
        posterior = chain(12).infer(method="mini_bucket", memory_limit=limit)
        assert posterior.exact
        assert posterior.marginal(0, 5)[0, 0] == pytest.approx(stay)
        assert posterior.marginal(*range(12)).iloc[0] == pytest.approx((1 + 1 / np.e) ** -11 / 2)


@pytest.mark.parametrize("n", [10**9, np.int64(2**62), 10**400])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda walk, steps, n: walk.unroll(n), "unrolling"),
        (lambda walk, steps, n: walk.forecast(steps, "x", n), "a forecast"),
        (lambda walk, steps, n: walk.filter(steps, "x", particles=n), "particle filter"),
        (lambda walk, steps, n: walk.online("x", particles=n).update(steps), "particle filter"),
        (lambda walk, steps, n: gmexp.edge_strengths(steps, "gaussian_dag", n=n), "bootstrap"),
    ],
)
def test_a_huge_count_is_refused(small_machine, call, message, n):
    step = nx.DiGraph([(("x", -1), "x", {"weight": 1})])
    step.add_nodes_from(list(step), intercept=0, variance=1)
    walk = gmexp.compile(gmexp.chain(step), "gaussian_dag")
    with pytest.raises(gmexp.TooLargeError, match=message):
        call(walk, pd.DataFrame({"x": [0.0, 1.5]}), n)


@pytest.mark.parametrize("family", ["discrete_dag", "gaussian_mrf"])
def test_a_search_over_too_many_columns_is_refused(small_machine, family):
    with pytest.raises(gmexp.TooLargeError, match="a search over 8,000 columns"):
        gmexp.learn_structure(pd.DataFrame(np.zeros((3, 8000))), family)
