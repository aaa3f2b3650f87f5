"""Approximate inference: sweeps against NumPy, mini-buckets against pyGMs, scale, and accuracy."""

import json
import warnings
from contextlib import suppress
from functools import partial
from itertools import product
from time import perf_counter

import networkx as nx
import numpy as np

import gmexp
from gmexp import arrays
from gmexp._base.errors import ConvergenceWarning
from gmexp.formats import read_evidence
from harness import DATA, at_best_threads, duration, isolated, main, peak_memory, row, table, timed

warnings.simplefilter("ignore", ConvergenceWarning)

METHODS = ["bp", "trw", "mean_field", "mini_bucket", "gibbs"]
GRIDS_15_BOUND = 673.06


def grid(side, k):
    rng, nodes = np.random.default_rng(0), np.arange(side * side).reshape(side, side)
    right = np.stack([nodes[:, :-1], nodes[:, 1:]], axis=-1).reshape(-1, 2)
    down = np.stack([nodes[:-1], nodes[1:]], axis=-1).reshape(-1, 2)
    return rng.normal(size=(side * side, k)), rng.normal(0, 0.3, (k, k)), np.vstack([right, down])


def numpy_bp(unary, pairwise, side, tuned, n_sweeps):
    """Parallel updates on probabilities. If `tuned`, BLAS does the sums over states too."""
    fields, weights = np.exp(unary).reshape(side, side, -1), np.exp(pairwise)
    ones = np.ones(len(weights))
    left, right, above, below = np.ones((4, *fields.shape))
    for _ in range(n_sweeps):
        belief = fields * left * right * above * below
        for fresh, message in [
            ((belief[:, :-1] / right[:, :-1]) @ weights, left[:, 1:]),
            ((belief[:, 1:] / left[:, 1:]) @ weights.T, right[:, :-1]),
            ((belief[:-1] / below[:-1]) @ weights, above[1:]),
            ((belief[1:] / above[1:]) @ weights.T, below[:-1]),
        ]:
            totals = fresh @ ones if tuned else fresh.sum(axis=-1)
            np.divide(fresh, totals[..., None], out=message)
    belief = (fields * left * right * above * below).reshape(unary.shape)
    return belief / belief.sum(axis=1, keepdims=True)


def per_sweep(run, n_sweeps):
    """The time of one sweep, without the set-up."""
    short, long = (timed(partial(run, n), 3)[0] for n in (1, n_sweeps + 1))
    return (long - short) / n_sweeps


def our_bp(model, n_sweeps):
    return arrays.infer(*model, method="bp", tol=0, max_iter=n_sweeps).unary_grad


def sweeps():
    """From the arrays to the marginals. No plan is kept for a graph this large, and a run has one
    thread. The peer has its best number."""
    peers = "NumPy", "NumPy, sums by BLAS", "Ratio to the faster", "Largest difference"
    table("50 BP sweeps of a 300 x 300 grid, set-up counted", "States", "gmexp", *peers)
    for k in (2, 16):
        model = grid(300, k)
        ours, found = timed(partial(our_bp, model, 50))
        peer = partial(numpy_bp, *model[:2], 300)
        runs = [at_best_threads(partial(peer, tuned, 50)) for tuned in (False, True)]
        times, gap = [run[0] for run in runs], max(abs(found - run[1]).max() for run in runs)
        row(k, *map(duration, [ours, *times]), f"{min(times) / ours:.1f}x", f"{gap:.0e}")


def random_cycles(n, rng):
    """Each node's successors on two random cycles through all nodes, with no edge twice."""
    while True:
        onward = np.empty((2, n), int)
        for each in onward:
            order = rng.permutation(n)
            each[order] = np.roll(order, 1)
        edges = np.c_[np.tile(np.arange(n), 2), onward.ravel()]
        if len(np.unique(np.sort(edges), axis=0)) == 2 * n:
            return onward, edges


def numpy_bp_on_cycles(unary, pairwise, onward, n_sweeps):
    """As `numpy_bp`, tuned. For a table on each edge, `einsum` does the products."""
    (n, k), back = unary.shape, onward.argsort()
    fields, weights, ones = np.exp(unary), np.exp(pairwise), np.ones(k)
    weights = weights.reshape(2, n, k, k) if weights.ndim == 3 else [weights] * 2
    from_next, from_last = np.ones((2, 2, n, k))

    def send(cavity, table):
        fresh = cavity @ table if table.ndim == 2 else np.einsum("ei,eij->ej", cavity, table)
        fresh /= (fresh @ ones)[:, None]
        return fresh

    for _ in range(n_sweeps):
        belief = fields * from_next[0] * from_next[1] * from_last[0] * from_last[1]
        for c, weight in enumerate(weights):
            ahead = send(belief / from_next[c], weight)
            from_next[c] = send((belief / from_last[c]).take(onward[c], 0), weight.mT)
            ahead.take(back[c], 0, from_last[c], "clip")
    belief = fields * from_next.prod(axis=0) * from_last.prod(axis=0)
    return belief / belief.sum(axis=1, keepdims=True)


def random_graphs():
    title = "50 BP sweeps of a random graph of 40,000 nodes and degree 4, set-up counted"
    table(title, "States", "Tables", "gmexp", "NumPy", "Ratio", "Largest difference")
    rng, n = np.random.default_rng(0), 40_000
    onward, edges = random_cycles(n, rng)
    for k, count in product((2, 16), ((), (2 * n,))):
        model = rng.normal(size=(n, k)), rng.normal(0, 0.3, (*count, k, k))
        ours, found = timed(partial(our_bp, (*model, edges), 50), budget=4)
        theirs, wanted = at_best_threads(partial(numpy_bp_on_cycles, *model, onward, 50))
        cells = duration(ours), duration(theirs), f"{theirs / ours:.1f}x"
        row(k, "each edge's" if count else "one", *cells, f"{abs(found - wanted).max():.0e}")


def competition(name):
    path = DATA / "uai" / f"{name}.uai"
    return gmexp.load(path), read_evidence(f"{path}.evid")


def mini_buckets():
    import pygms
    from pygms.wmb import WMB

    theirs = pygms.GraphModel(pygms.readUai(str(DATA / "uai" / "Grids_15.uai")))
    start = perf_counter()
    order, _ = pygms.eliminationOrder(theirs, "minfill")
    ordered = perf_counter()
    buckets = WMB(theirs, order, iBound=16, weights=1.0)
    for _ in range(20):
        if (bound := buckets.msgForward(0.5, 0.1)) <= GRIDS_15_BOUND:
            break
        buckets.msgBackward(0, 0)
    end = perf_counter()
    models = [competition("Grids_15")[0] for _ in range(5)]  # so that each run makes its plan
    ours, found = timed(lambda: models.pop().infer(method="mini_bucket").log_partition)
    table("Mini-buckets on Grids_15", "", "Bound", "Time", "Over gmexp's")
    row("gmexp, defaults", f"{found:.2f}", duration(ours), "")
    for name, time in [("pyGMs, i-bound 16", end - start), ("less its ordering", end - ordered)]:
        row(name, f"{bound:.2f}", duration(time), f"{time / ours:.1f}x")


def spin_glass(side, coupling, periodic, seed):
    """Fields uniform within 1, and couplings within `coupling`."""
    rng, spins = np.random.default_rng(seed), np.array([1.0, -1.0])
    graph = nx.convert_node_labels_to_integers(nx.grid_2d_graph(side, side, periodic))
    nx.set_node_attributes(graph, {v: [0, 1] for v in graph}, "states")
    tables = {(v,): rng.uniform(-1, 1) * spins for v in graph}
    tables |= {e: rng.uniform(-coupling, coupling) * np.outer(spins, spins) for e in graph.edges}
    graph.graph["log_potentials"] = tables
    return gmexp.compile(graph, "discrete_mrf"), tables


def strong_grids():
    import pygms
    from pygms.wmb import WMB

    columns = "gmexp's bound", "Time", "pyGMs' bound", "Time", "gmexp's less pyGMs'"
    table("Mini-buckets' defaults, against 8 passes at i-bound 16", "Grid", "Couplings", *columns)
    for seed, case in enumerate([(20, 15, True), (22, 5, False), (26, 10, False)], 1):
        model, tables = spin_glass(*case, seed)
        ours, found = timed(partial(model.log_partition, method="mini_bucket"), 1)
        theirs = pygms.GraphModel(
            [pygms.Factor([pygms.Var(v, 2) for v in s], np.exp(t)) for s, t in tables.items()]
        )
        start, bounds = perf_counter(), []
        buckets = WMB(theirs, pygms.eliminationOrder(theirs, "minfill")[0], iBound=16, weights=1.0)
        for _ in range(8):
            bounds.append(buckets.msgForward(0.5, 0.1))
            buckets.msgBackward(0, 0)
        side, coupling, periodic = case
        cells = (
            f"{found:.2f}",
            duration(ours),
            f"{min(bounds):.2f}",
            duration(perf_counter() - start),
        )
        name = f"{side} x {side}" + " torus" * periodic
        row(name, f"±{coupling}", *cells, f"{found - min(bounds):+.2f}")


def image_memory(method):
    def work():
        out = arrays.infer(*grid(1000, 16), method=method, max_iter=2)
        return out.log_partition, out.mode()

    return peak_memory(work)[1]


def scale():
    table("BP on grids of 16 states", "Side", "Edges", "A sweep", "For each edge")
    for side in (250, 500, 1000):
        model = grid(side, 16)
        sweep = per_sweep(partial(our_bp, model), 30)
        row(side, f"{len(model[2]):,}", duration(sweep), f"{sweep / len(model[2]) * 1e9:.0f} ns")
    table("1,000 x 1,000 x 16: gradients, log-partition and mode", "Method", "Peak of the process")
    for method in ("bp", "trw"):
        row(method, f"{isolated(image_memory, method) / 1e9:.2f} GB")


def marginal_error(posterior, name):
    """The mean total variation from the published marginals."""
    path = DATA / "uai" / f"{name}.uai.MAR"
    if not path.exists():
        return "-"
    published, errors = iter(map(float, path.read_text().split()[2:])), []
    for found in posterior.marginals().values():
        truth = [next(published) for _ in range(int(next(published)))]
        errors.append(abs(found - truth).sum() / 2)
    return f"{np.mean(errors):.3f}" + "*" * (not posterior.converged)


def accuracy():
    """The tables of docs/approximate.md. A star marks a run that did not converge."""
    values, errors = [], []
    for name, known in json.loads((DATA / "uai" / "index.json").read_text()).items():
        model, evidence = competition(name)
        truth, runs = known.get("ln_z", known["published_log10_z"] * np.log(10)), {}
        for method in METHODS:
            with suppress(gmexp.UnsupportedError):
                options = {"seed": 0} if method == "gibbs" else {}
                runs[method] = model.infer(evidence, method=method, **options)
        excesses = [
            f"{runs[m].log_partition - truth:+.2f}" + "*" * (not runs[m].converged)
            if m in runs
            else "-"
            for m in METHODS[:-1]
        ]
        found = runs["mini_bucket"].diagnostics
        estimate = f"{found['estimate'] - truth:+.3f} ± {found['standard_error']:.3f}"
        values.append([name, f"{truth:.2f}", *excesses, estimate])
        errors.append(
            [name, *(marginal_error(runs[m], name) if m in runs else "-" for m in METHODS)]
        )
    table("Error in ln Z", "Model", "ln Z", *METHODS[:-1], "Importance estimate")
    for cells in values:
        row(*cells)
    table("Error in the marginals", "Model", *METHODS)
    for cells in errors:
        row(*cells)


if __name__ == "__main__":
    main(["numpy", "pygms"], sweeps, random_graphs, mini_buckets, strong_grids, scale, accuracy)
