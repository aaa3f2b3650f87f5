"""The ways to run a batch of pairwise models, from arrays that have been checked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from gmexp._base import registry
from gmexp._base.caching import cached_property
from gmexp._base.errors import ImpossibleEvidenceError, UnsupportedError
from gmexp._base.memory import check_memory
from gmexp._base.threads import count_threads, share, spans
from gmexp._base.types import Codes, Floats
from gmexp.data.rows import Rows
from gmexp.inference.chains.engine import Chains
from gmexp.inference.engine import Solution, warn_unconverged
from gmexp.inference.tables.engine import TableEngine
from gmexp.inference.tables.graph_cut import Pairwise
from gmexp.structure.cliques import CliqueTable

SMALLER = "use a smaller batch, or fewer states"
KEPT_EDGES = 100_000  # the plans of the last few graphs up to this size are kept
BLOCK = 2**19  # entries of edges' tables that are repeated at once, for members that share them
SMALL = 1000  # up to so many nodes, sum-product runs at once, so that `infer` itself warns

Gradients = tuple[Floats, Floats]


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Each gradient has its input's shape, and is summed over a batch that shares that input.

    Answers are computed when first read, so `mode()` alone pays for no marginals.
    """

    _shape: tuple[int, ...]  # of `unary`
    _gradients: Callable[[], Gradients]
    _log_partition: Callable[[], Any]
    _mode: Callable[[], Codes]
    _solutions: Callable[[], Sequence[Solution]] = tuple  # one for each member; none for chains
    _is_exact: bool = False  # known with no run
    _marginals: Callable[[], Floats] | None = None  # where they cost less without the edges'

    def __repr__(self) -> str:
        return f"Result(exact={self.exact}, converged={self.converged}, bound={self.bound!r})"

    @cached_property
    def _both(self) -> Gradients:
        return self._gradients()

    @property
    def unary_grad(self) -> Floats:
        """The nodes' marginals."""
        return (self._marginals() if self._marginals else self._both[0]).reshape(self._shape)

    @property
    def pairwise_grad(self) -> Floats:
        """The edges' marginals, summed over whatever shares a table."""
        return self._both[1]

    @property
    def log_partition(self) -> Any:
        """A float, or one for each member of a batch."""
        found = self._log_partition()
        return np.array(found) if len(self._shape) == 3 else float(found[0])

    @property
    def exact(self) -> bool:
        """Whether every member's answers are exact."""
        return self._is_exact or all(s.exact for s in self._solutions())

    @property
    def converged(self) -> bool:
        """Whether every member's run converged."""
        return self._is_exact or all(s.converged for s in self._solutions())

    @property
    def bound(self) -> str | None:
        """The side, "lower" or "upper", on which `log_partition` bounds the true one; or None."""
        bounds = set() if self._is_exact else {s.bound for s in self._solutions()}
        return bounds.pop() if len(bounds) == 1 else None

    @property
    def diagnostics(self) -> dict[str, Any]:
        """What the method measured of its run, by name. In a batch, each is a (B,) array."""
        found = [s.diagnostics for s in self._solutions()]
        if len(self._shape) == 2:
            return found[0] if found else {}
        names = dict.fromkeys(name for each in found for name in each)
        return {name: np.array([each.get(name, np.nan) for each in found]) for name in names}

    def mode(self) -> np.ndarray:
        """The most probable states, (N,) or (B, N); -1 past a length, or with no possible state."""
        return self._mode().astype(np.int64).reshape(self._shape[:-1])


def run(
    nodes: Floats,
    tables: Floats,
    pairs: Codes,
    sizes: np.ndarray,
    kind: type[TableEngine],
    is_chain: bool,
    options: dict[str, Any],
) -> Result:
    """Choose a way for these arrays, by what the engine says that it can do.

    They have the shapes that `gmexp.arrays.infer` takes.
    """
    n, k = nodes.shape[-2:]
    shape = tables.shape
    tables = tables.reshape((1,) * (4 - tables.ndim) + shape)
    members = nodes.reshape(len(sizes), n, k)

    def solve(members: Floats, tables: Floats, sizes: np.ndarray) -> Result:
        if is_chain and kind.always_exact and options.keys() <= {"n_jobs"}:
            return _on_chains(members, tables, sizes, options.get("n_jobs"))
        if kind.always_exact and len(sizes) > 1 and len(pairs) and sizes.min() == n:
            return _in_lanes(members, tables, pairs, kind, options)
        if kind.pairwise_solution and (k <= 2 or tables.min(initial=0) > -np.inf):
            return _from_arrays(members, tables, pairs, sizes, kind, options)
        return _one_by_one(members, tables, pairs, sizes, kind, options)

    least = 8 if kind.always_exact and not is_chain else 1  # lanes need several
    step = max(BLOCK // max(tables.size, 1), least)
    if not kind.mode_only and len(tables) == 1 < tables.shape[1] and len(sizes) > step:
        found = _in_blocks(solve, members.copy(), tables.copy(), sizes, step, kind)
    else:
        found = solve(members, tables, sizes)
    return replace(
        found,
        _shape=nodes.shape,
        _gradients=lambda: (found.unary_grad, found.pairwise_grad.reshape(shape)),
    )


def _on_chains(nodes: Floats, tables: Floats, sizes: np.ndarray, n_jobs: int | None) -> Result:
    """Here and below, `nodes` is (B, N, K), and `tables` (B or 1, E or 1, K, K)."""
    count, n, k = nodes.shape
    if not count:
        nothing = np.zeros(nodes.shape), np.zeros(tables.shape)
        return Result(nodes.shape, lambda: nothing, list, partial(_modes, [], sizes, n))
    if len(tables) > 1 and tables.shape[1] == 1 and n != 2:
        return _joined([_on_chains(nodes[b], tables[b], sizes[b], n_jobs) for b in spans(count, 1)])
    kept = np.arange(n) < sizes[:, None]
    whole, shared = bool(kept.all()), tables.shape[:2] == (1, 1)

    def packed(values: Floats, mask: np.ndarray, cell: tuple[int, ...]) -> Floats:
        """A copy, since `mode` reads it after the caller has had time to change the original."""
        values = np.broadcast_to(values, (*mask.shape, *cell))
        check_memory(2 * values.size, f"a batch of shape {values.shape}", SMALLER)
        return values.copy().reshape(-1, *cell) if whole else values[mask]

    def padded(values: np.ndarray, mask: np.ndarray, padding: int) -> np.ndarray:
        if whole:
            return values.reshape(mask.shape + values.shape[1:])
        out = np.full(mask.shape + values.shape[1:], padding, values.dtype)
        out[mask] = values
        return out

    steps = tables[0, 0].copy() if shared else packed(tables, kept[:, 1:], (k, k))
    chains = Chains(packed(nodes, kept, (k,)), steps, sizes, n_jobs=n_jobs, copy=False)
    expectations, shape = cache(chains.expectations), tables.shape

    def gradients() -> Gradients:
        _, marginals, joint = expectations()
        assert joint is not None
        if shared:
            joint = joint.reshape(shape)
        else:
            joint = padded(joint, kept[:, 1:], 0)
            joint = joint if shape[0] == count else joint.sum(axis=0, keepdims=True)
        return padded(marginals, kept, 0), joint

    def mode() -> Codes:
        return padded(chains.mode()[1], kept, -1)

    return Result(nodes.shape, gradients, lambda: expectations()[0], mode, _is_exact=True)


def _in_blocks(
    solve: Callable[..., Result],
    nodes: Floats,
    tables: Floats,
    sizes: np.ndarray,
    step: int,
    kind: type[TableEngine],
) -> Result:
    """Inference on a few members at a time, since each needs a copy of the edges' tables."""
    exact, blocks = kind.always_exact, spans(len(sizes), step)
    lacking: dict[str, str] = {}  # the errors for answers that this method cannot give

    def block(span: slice) -> Result:
        return solve(nodes[span], tables, sizes[span])

    def reports(found: Result) -> list[Any]:
        """What `Result` reads of each solution, without its tables."""
        names = "exact", "converged", "bound", "diagnostics"
        return [SimpleNamespace(**{n: getattr(s, n) for n in names}) for s in found._solutions()]

    @contextmanager
    def noting(answer: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            lacking[answer] = str(error)

    def read(answer: str) -> Any:
        found = moments()[answer]
        if answer in lacking:
            raise UnsupportedError(lacking[answer])
        return found

    @cache
    def moments() -> dict[str, Any]:
        values, marginals, runs = np.empty(len(sizes)), np.empty(nodes.shape), []
        joint = np.zeros(tables.shape)
        for span in blocks:
            found = block(span)
            with noting("values"):
                values[span] = found.log_partition
            with noting("gradients"):
                marginals[span] = found.unary_grad
                joint += found.pairwise_grad.reshape(tables.shape)
            runs += [] if exact else reports(found)
            del found  # before the next is made
        return {"values": values, "gradients": (marginals, joint), "runs": runs}

    if exact or _waits(kind, sizes):
        block(slice(sizes.argmax(), sizes.argmax() + 1))  # which refuses what is too large
    else:
        moments()  # now, so that `infer` itself warns
    return Result(
        nodes.shape,
        partial(read, "gradients"),
        partial(read, "values"),
        lambda: np.concatenate([block(span).mode() for span in blocks]),
        lambda: read("runs") or [report for span in blocks for report in reports(block(span))],
        _is_exact=exact,
    )


def _joined(members: list[Result]) -> Result:
    """One result from those of exact chains that share nothing."""

    def stacked(read: Callable[[Result], Any]) -> Any:
        return np.concatenate([read(member) for member in members])

    return Result(
        (len(members), *members[0]._shape[1:]),
        lambda: (stacked(lambda r: r.unary_grad), stacked(lambda r: r.pairwise_grad)),
        lambda: stacked(lambda r: r.log_partition),
        lambda: stacked(Result.mode),
        _is_exact=True,
    )


def _in_lanes(
    nodes: Floats, tables: Floats, pairs: Codes, kind: type[TableEngine], options: dict[str, Any]
) -> Result:
    count, n, k = nodes.shape
    cliques = _cliques(n, k, pairs, tables.shape[1] == 1)
    flat = tables.reshape(len(tables), -1)
    check_memory(2 * count * cliques.size, f"a batch of {count:,} models", SMALLER)
    thetas = np.hstack([nodes.reshape(count, n * k), np.broadcast_to(flat, (count, flat.shape[1]))])
    engine = kind(thetas[0], cliques, **options)
    engine.check_room()
    moments = cache(partial(engine.batch, thetas, True))

    def gradients() -> Gradients:
        mus = moments()[1]
        assert mus is not None
        joint = mus[:, n * k :] if len(tables) > 1 else mus[:, n * k :].sum(axis=0)
        return mus[:, : n * k].reshape(nodes.shape), joint

    return Result(
        nodes.shape,
        gradients,
        lambda: moments()[0],
        lambda: np.array([_exact_mode(engine.at(theta)) for theta in thetas]),
        lambda: [engine.run(engine.no_evidence)] * count,  # for diagnostics, which they share
        _is_exact=True,
    )


def _exact_mode(engine: TableEngine) -> Codes:
    """By max-product alone: a run would compute the marginals too."""
    return engine.modes(Rows([None] * len(engine.cliques.cards), 1))[:, 0]


def _members(
    nodes: Floats, tables: Floats, pairs: Codes, sizes: np.ndarray
) -> Iterator[tuple[Floats, Any, tuple[int, Any]]]:
    """Each member's own rows of `nodes`, its index into `pairs`, and its index into `tables`."""
    for member, size in enumerate(sizes.tolist()):
        kept = slice(None) if size == nodes.shape[1] else pairs.max(axis=1) < size
        part = member if len(tables) > 1 else 0, slice(None) if tables.shape[1] == 1 else kept
        yield nodes[member, :size], kept, part


def _from_arrays(
    nodes: Floats,
    tables: Floats,
    pairs: Codes,
    sizes: np.ndarray,
    kind: type[TableEngine],
    options: dict[str, Any],
) -> Result:
    """The mode by the engine's `pairwise_solution`, with no clique table."""
    k, n_jobs, method = nodes.shape[2], options.pop("n_jobs", None), registry.label_of(kind)
    count_threads(n_jobs)  # which refuses a wrong value

    def solve(member: tuple[Floats, Any, tuple[int, Any]]) -> Solution:
        own, kept, part = member
        ends, logs = pairs[kept], tables[part]

        def name(pair: int) -> str:
            place = f" of member {part[0]}" if len(tables) > 1 else ""
            return f"edges[{np.arange(len(pairs))[kept][pair]}], {ends[pair].tolist()},{place}"

        offsets = np.broadcast_to(np.arange(len(logs)) * k * k, len(ends))
        model = Pairwise(own.ravel(), np.arange(0, own.size + 1, k), ends, logs.ravel(), offsets)
        assert kind.pairwise_solution
        return kind.pairwise_solution(model, name, **options)

    found = share(solve, list(_members(nodes, tables, pairs, sizes)), n_jobs)
    if not all(solution.converged for solution in found):
        warn_unconverged(method)

    def gradients() -> Gradients:
        raise UnsupportedError(f"method={method!r} cannot give marginals, only the mode")

    return Result(
        nodes.shape,
        gradients,
        lambda: [solution.log_partition for solution in found],
        partial(_modes, found, sizes, nodes.shape[1]),
        lambda: found,
    )


def _one_by_one(
    nodes: Floats,
    tables: Floats,
    pairs: Codes,
    sizes: np.ndarray,
    kind: type[TableEngine],
    options: dict[str, Any],
) -> Result:
    shape, table_shape, (_, n, k) = nodes.shape, tables.shape, nodes.shape
    engines, parts = [], []
    for own, kept, part in _members(nodes, tables, pairs, sizes):
        cliques = _cliques(len(own), k, pairs[kept], tables.shape[1] == 1)
        theta = np.concatenate([own.ravel(), tables[part].ravel()])[: cliques.size]
        engines.append(kind(theta, cliques, **options))
        parts.append(part)

    @cache
    def solutions() -> list[Solution]:
        found = [engine.solve(engine.no_evidence) for engine in engines]
        for engine, solution in zip(engines, found, strict=True):
            solution.method = engine.method
        return found

    @cache
    def finished() -> list[Solution]:
        if not all(solution.converged for solution in solutions()):
            warn_unconverged(engines[0].method)
        return solutions()

    def gradients() -> Gradients:
        marginals, joint = np.zeros(shape), np.zeros(table_shape)
        for rows, size, part, solution in zip(marginals, sizes, parts, finished(), strict=True):
            if solution.possible:
                own, others = np.split(solution.statistics(), [size * k])
                if len(sizes) == 1 and size == n and len(others):  # an image is too large to copy
                    return own, others
                rows[:size] = own.reshape(size, k)
                if len(others):
                    joint[part] += others.reshape(joint[part].shape)
        return marginals, joint

    @cache
    def marginals() -> Floats:
        return finished()[0].marginals() if finished()[0].possible else np.zeros(shape)

    waits = _waits(kind, sizes)

    def mode() -> Codes:
        if not kind.always_exact:
            return _modes(solutions(), sizes, n, waits)
        states = np.full((len(sizes), n), -1, np.int32)
        for row, size, engine in zip(states, sizes, engines, strict=True):
            if size:
                row[:size] = _exact_mode(engine)
        return states

    for engine in engines:
        engine.check_room()
    if not kind.always_exact:
        solutions() if waits else finished()
    return Result(
        shape,
        gradients,
        lambda: [solution.log_partition for solution in finished()],
        mode,
        solutions,
        kind.always_exact,
        marginals if waits and sizes.tolist() == [n] else None,
    )


def _waits(kind: type[TableEngine], sizes: np.ndarray) -> bool:
    """Whether sum-product is put off, since the mode does not need it."""
    return kind.solves_lazily and sizes.sum() > SMALL


def _modes(solutions: Sequence[Solution], sizes: np.ndarray, n: int, unrun: bool = False) -> Codes:
    """If sum-product is `unrun`, the search for the mode finds out by itself what is possible."""
    states = np.full((len(sizes), n), -1, np.int32)
    for row, size, solution in zip(states, sizes, solutions, strict=True):
        with suppress(ImpossibleEvidenceError):  # which only the search for a mode may show
            row[:size] = solution.mode() if unrun or solution.possible else -1
    if any(solution.cut_short for solution in solutions):
        warn_unconverged(solutions[0].method)
    return states


def _cliques(n: int, k: int, pairs: Codes, tied: bool) -> CliqueTable:
    build = _build_cliques if n + len(pairs) <= KEPT_EDGES else _build_cliques.__wrapped__
    return build(n, k, pairs.tobytes(), tied)


@lru_cache(maxsize=8)
def _build_cliques(n: int, k: int, pairs: bytes, tied: bool) -> CliqueTable:
    ends = np.frombuffer(pairs, np.int32)
    starts = np.concatenate([np.arange(n), n + np.arange(0, len(ends) + 1, 2)])
    ties = np.minimum(np.arange(len(starts) - 1), n) if tied else None
    return CliqueTable(np.full(n, k), starts, np.concatenate([np.arange(n), ends]), ties)
