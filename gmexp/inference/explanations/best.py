"""The k most probable assignments, from one pass of max-product.

After that pass, each state of a bucket has a regret given the states above it, and an assignment
scores the best less the sum of its regrets. So every assignment is an earlier one with one more
departure from the best states, lower in the tree than its last (Lawler's partition). Each costs
one decoding, and no table is passed over again.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

import numpy as np

from gmexp._base.memory import check_rows
from gmexp._base.segments import starts_of
from gmexp._base.types import Codes
from gmexp._core.tables import decoding
from gmexp.inference.tables.exact import Exact

from .marginal import Query, marginal_model


def most_probable(query: Query, variables: Sequence[int], k: int) -> list[tuple[Codes, float]]:
    """Up to `k` possible states of `variables`, best first, each with its log probability."""
    engine = marginal_model(query, variables)
    cards = engine.cliques.cards
    k = min(k, int(2 ** min(np.log2(cards).sum(), 500)) + 1)
    check_rows(k, 2 * cards.sum() + 12 * len(variables) + 100, "a list of modes")
    log_partition, chosen = engine.log_partition(), list(variables)
    observed = query.evidence[chosen]  # the engine gives those state 0, and the others have -1
    return [
        (np.maximum(states[chosen], observed), min(0.0, score - log_partition))
        for states, score in _best_first(engine, k)
    ]


def _best_first(engine: Exact, k: int) -> Iterator[tuple[Codes, float]]:
    evidence, schedule = engine.no_evidence, engine.schedule(engine.no_evidence)
    tree = schedule.tree
    starts = starts_of(tree.cards)
    buckets = np.arange(len(tree.cards)).repeat(tree.cards)
    states, best = np.empty((len(evidence), 1), np.int32), np.empty(1)
    found: list[tuple[Codes, np.ndarray, np.ndarray]] = []  # states, departures and their losses
    heap: list[tuple[float, int, int]] = []  # a loss, the assignment, and which of its departures

    def offer(number: int, rank: int) -> None:
        if rank < len(losses := found[number][2]):
            heappush(heap, (losses[rank], number, rank))

    with engine.workspace(schedule) as space:
        decoding.max_product(space, evidence[:, None], 1, best, states)
        loss, bucket = 0.0, len(evidence)
        while True:
            regrets = np.full(starts[bucket] + 1, np.inf)
            decoding.complete(space, states, bucket, regrets)
            yield states[:, 0], float(best[0] - loss)
            cells = regrets.argsort(kind="stable")[: k - len(found)]
            cells = cells[regrets[cells] < np.inf]
            found.append((states, cells, loss + regrets[cells]))
            offer(len(found) - 1, 0)
            if len(found) == k or not heap:
                return
            loss, number, rank = heappop(heap)
            offer(number, rank + 1)
            states, cell = found[number][0].copy(), found[number][1][rank]
            bucket = buckets[cell]
            states[tree.variables[bucket]] = cell - starts[bucket]
