"""Exact queries on a batch of rows: a block at a time, as lanes or on a tree for each row."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gmexp._base.memory import check_rows
from gmexp._base.threads import merged, spans
from gmexp._base.types import Codes, Floats
from gmexp._core.tables import decoding
from gmexp._core.tables.junction import Propagator
from gmexp.data.rows import Rows
from gmexp.structure.buckets import known_tree

from .engine import weighted_sum
from .pruning import COMPILE_COST, PLAN_COST, Part, Relevance, roles_in
from .schedule import BUCKET_COST, for_rows

if TYPE_CHECKING:
    from .exact import Exact

TASK = 2**22  # table entries in one thread's turn: short enough for Ctrl-C to be felt
BLOCK = 2**18  # cells of data in one thread's turn
MANY_ROWS = 256  # for which even a small model is worth pruning
TRACE = 1e-150  # of a count: enough for a table that no row informs to keep its values

Runs = Iterator[tuple[Propagator, int, np.ndarray, Codes]]
Question = Callable[[Relevance, np.ndarray], Part]  # from the variables' roles


def log_masses(engine: "Exact", rows: Rows) -> Floats:
    if (part := _for_columns(engine, rows, Relevance.for_mass)) is not None:
        if not len(part.variables):
            return np.zeros(len(rows))
        return engine.on(part)[0].log_masses(part.of(rows))
    result = np.empty(len(rows))

    def task(span: slice, block: Codes, complete: np.ndarray, runs: Runs) -> tuple[()]:
        result[span][complete] = engine.cells.score(engine.theta, _columns(block, complete))
        for space, lanes, chosen, evidence in runs:
            found = np.empty(evidence.shape[1])
            space.sum_product(evidence, lanes, found)
            result[span][chosen] = found
        return ()

    _over_blocks(engine, rows, task, Relevance.for_mass)
    return result


def marginals(engine: "Exact", rows: Rows, variable: int) -> Floats:
    """The variable is missing from every row."""
    check_rows(len(rows), int(engine.cliques.cards[variable]))
    question = partial(Relevance.for_targets, targets=[variable], check=True)
    if (part := _for_columns(engine, rows, question)) is not None:
        own = int(part.variables.searchsorted(variable))
        return engine.on(part)[0].marginals(part.of(rows), own)
    result = np.empty((len(rows), engine.cliques.cards[variable]))
    places = np.full(len(engine.cliques.cards), -1)
    places[variable] = 0

    def task(span: slice, block: Codes, complete: np.ndarray, runs: Runs) -> tuple[()]:
        for space, lanes, chosen, evidence in runs:
            log_mass = np.empty(evidence.shape[1])
            found = np.zeros((result.shape[1], len(log_mass)))
            space.sum_product(evidence, lanes, log_mass, places, found)
            found[:, log_mass == -np.inf] = np.nan
            result[span][chosen] = found.T
        return ()

    _over_blocks(engine, rows, task, question)
    return result


def modes(engine: "Exact", rows: Rows) -> Codes:
    check_rows(len(rows), len(engine.cliques.cards))
    result = np.empty((len(engine.cliques.cards), len(rows)), np.int32)

    def task(span: slice, block: Codes, complete: np.ndarray, runs: Runs) -> tuple[()]:
        result[:, span] = block
        for space, lanes, chosen, evidence in runs:
            log_mass, found = np.empty(evidence.shape[1]), np.empty_like(evidence)
            decoding.max_product(space, evidence, lanes, log_mass, found)
            found[:, log_mass == -np.inf] = -1
            result[:, span][:, chosen] = found
        return ()

    _over_blocks(engine, rows, task)
    return result


def expected(engine: "Exact", rows: Rows, prune: bool = False) -> tuple[float, Floats]:
    """With `prune`, a row may add nothing to its barren tables.

    That changes neither the gradient of a DAG's likelihood nor the fixed points of its EM.
    """
    question = Relevance.for_mass if prune and rows.gaps.any() and engine.prunes else None
    if question and (part := _for_columns(engine, rows, question)) is not None:
        total, counts = 0.0, TRACE * np.exp(engine.theta)
        if len(part.variables):
            small, places = engine.on(part)
            total, own = small.expected(part.of(rows), prune)
            counts[places] = 0
            np.add.at(counts, places, own)
        return total, counts

    def task(span: slice, block: Codes, complete: np.ndarray, runs: Runs) -> tuple[float, Floats]:
        weights, statistics = rows.weights_in(span), np.zeros(engine.cliques.size)
        engine.cells.count(_columns(block, complete), weights[complete], statistics)
        total = weighted_sum(statistics, engine.theta)
        for space, lanes, chosen, evidence in runs:
            found, parts = np.empty(evidence.shape[1]), weights[chosen]
            space.sum_product(evidence, lanes, found, None, None, statistics[:, None], parts)
            total += weighted_sum(parts, found)
        return total, statistics

    cliques = engine.cliques
    total, counts = _over_blocks(engine, rows, task, question) or (0.0, np.zeros(cliques.size))
    if question:
        heads = cliques.members[cliques.starts[1:] - 1]
        gapped = np.bincount(cliques.ties, rows.gaps[heads]) > 0
        counts += TRACE * np.exp(engine.theta) * gapped.repeat(np.diff(cliques.bounds))
    return total, counts


def unpruned_cost(engine: "Exact", rows: Rows) -> float:
    """The table entries of one pass over the rows on the whole model; infinite if too large."""
    schedule, cost = for_rows(engine.cliques, rows.gaps, len(rows) or 1, engine.memory_limit)
    return cost * len(rows) if schedule else np.inf


def _for_columns(engine: "Exact", rows: Rows, question: Question) -> Part | None:
    """The part that serves every row, if that is less than the whole."""
    if rows.gaps.max(initial=0) < 1:  # nothing is barren in every row, and nothing is a target
        return None
    if not (engine.prunes or (len(rows) >= MANY_ROWS and engine.relevance.is_directed)):
        return None
    is_quick = BUCKET_COST * len(rows) * len(rows.gaps) < COMPILE_COST
    if is_quick and np.count_nonzero(rows.gaps) == 1 and known_tree(engine.cliques):
        return None
    part = question(engine.relevance, roles_in(rows.gaps))
    drops_gaps = np.count_nonzero(rows.gaps[part.variables]) < np.count_nonzero(rows.gaps)
    return part if drops_gaps or 2 * len(part.cliques) < len(engine.cliques) else None


def _cost_by_part(engine: "Exact", rows: Rows, question: Question | None, to_beat: float) -> float:
    """What a row costs on a part of its own, judged by a few of them."""
    if question is None or to_beat < PLAN_COST or not engine.prunes:
        return np.inf
    chosen = {k * (len(rows) - 1) // 3 for k in range(4)}
    masks = [rows.block(slice(row, row + 1))[:, 0] >= 0 for row in chosen]
    parts = [question(engine.relevance, mask) for mask in masks]
    if sum(part.planning for part in parts) > to_beat * len(parts):
        return np.inf
    return sum(part.cost for part in parts) / len(parts)


def _over_blocks(
    engine: "Exact", rows: Rows, task: Callable[..., Any], question: Question | None = None
) -> Any:
    """The merged results of `task` on each block, with the runs that cover its gapped rows.

    Given the `question` that is asked of a row, each may run on a part of its own.
    """
    schedule, cost, n_threads = None, float(len(engine.cliques) + 1), engine.n_jobs
    if rows.gaps.any():
        schedule, cost = for_rows(engine.cliques, rows.gaps, len(rows), engine.memory_limit)
        by_part = _cost_by_part(engine, rows, question, cost)
        if by_part < cost or (schedule is None and question and engine.prunes):
            schedule, cost = None, min(cost, by_part)
        else:
            question = None
        n_threads = engine.room_for_threads(schedule)
    lanes = schedule.lanes if schedule else 1
    sometimes = slice(None) if rows.gaps.any() else slice(0)
    size = max(1, int(min(TASK / cost, BLOCK / max(len(rows.columns), 1))) // lanes) * lanes

    def runs(block: Codes, gapped: np.ndarray) -> Runs:
        if not gapped.any():
            return
        for chosen in [gapped] if schedule else _alike(block, gapped):
            plan, part = schedule, None
            if plan is None and question:
                part = question(engine.relevance, block[:, chosen[0]] >= 0)
                plan = part.schedule(engine.memory_limit)
            plan = plan or engine.schedule(block[:, chosen[0]])
            with engine.workspace(plan, len(rows) > 1 or engine.cliques.tied, part) as space:
                yield space, plan.lanes, chosen, _columns(block, chosen)

    def one(span: slice) -> Any:
        block = rows.block(span)
        gapped = block[sometimes].min(axis=0, initial=0) < 0
        return task(span, block, ~gapped, runs(block, gapped))

    return merged(one, spans(len(rows), size), n_threads)


def _alike(block: Codes, gapped: np.ndarray) -> list[np.ndarray]:
    """The gapped rows, in groups that miss the same variables."""
    groups: dict[bytes, list[int]] = {}
    for row in np.flatnonzero(gapped).tolist():
        groups.setdefault((block[:, row] < 0).tobytes(), []).append(row)
    return list(map(np.array, groups.values()))


def _columns(block: Codes, chosen: np.ndarray) -> Codes:
    if chosen.dtype == bool:
        return block if chosen.all() else block.compress(chosen, axis=1)
    return block.take(chosen, axis=1)
