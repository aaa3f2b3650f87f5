"""The search for an elimination order.

No heuristic is always good, so several take turns with seeded noise, for longer when inference is
costly. Effort is counted in steps and not in seconds, so every machine finds the same order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gmexp._base.segments import starts_of
from gmexp._base.types import Codes, Floats, Offsets
from gmexp._core.tables.elimination import Eliminator, Rule
from gmexp._core.tables.scopes import nearby

HOPELESS = 1e15  # table entries at which a trial is given up
MOST_EFFORT = 25_000_000  # steps: a few tenths of a second
PATIENCE = 500  # trials that gain under 1%, after which an affordable order is kept
AFFORDABLE = 1e8  # table entries
PROBE = 4_000  # variables in the patch on which a very large graph is tried first


class Scopes(NamedTuple):
    """Cliques without tables."""

    cards: Codes
    starts: Offsets
    members: Codes

    def among(self, variables: np.ndarray) -> "Scopes":
        """The scopes restricted to `variables`, which are renumbered in that order."""
        numbers = np.full(len(self.cards), -1, np.int32)
        numbers[variables] = np.arange(len(variables))
        members = numbers[self.members]
        kept = members >= 0
        return Scopes(self.cards[variables], np.unique(starts_of(kept)[self.starts]), members[kept])


def find_order(scopes: Scopes, effort: float, to_beat: float = HOPELESS) -> Codes | None:
    """An elimination order whose tables total under `to_beat` entries, or None if none is found.

    The search stops after `effort` steps for each table entry of the best order so far, or
    when it has stopped finding better ones.
    """
    n = len(scopes.cards)
    if n > 4 * PROBE and _patch_is_too_wide(scopes):
        return None
    max_steps = MOST_EFFORT + 100 * len(scopes.members)
    easy, cost = Eliminator(*scopes).run(Rule.SIMPLICIAL, np.ones(n), to_beat, max_steps)
    if cost == np.inf or len(easy) == n:
        return easy if cost < np.inf else None
    # Simplicial variables add no fill-in, so the trials need only the others.
    remains = np.ones(n, bool)
    remains[easy] = False
    hard = np.flatnonzero(remains).astype(np.int32)
    core = scopes.among(hard)
    eliminator, best, least = Eliminator(*core), None, to_beat - cost
    idle = 0
    for rule, bias in _trials(core):
        order, cost = eliminator.run(rule, bias, least, max_steps)
        idle = 0 if cost < 0.99 * least else idle + 1
        if cost < least:
            best, least = order, cost
        if idle >= PATIENCE and least < AFFORDABLE:
            break
        allowed = MOST_EFFORT if least < HOPELESS / 1e3 else MOST_EFFORT / 4
        if eliminator.work > min(effort * least, allowed + 30 * len(core.members)):
            break
    return None if best is None else np.concatenate([easy, hard[best]])


def _trials(core: Scopes) -> Iterator[tuple[Rule, Floats]]:
    n = len(core.cards)
    rules = [Rule.WEIGHTED_FILL, Rule.FILL, Rule.SIZE]
    for rule in rules:
        yield rule, np.ones(n)
    # Greedy rules leave holes in a grid, where breadth-first order from a far corner is best.
    front = np.zeros(n)
    reached = nearby(*core, nearby(*core, 0)[-1])
    front[reached] = np.arange(len(reached))
    yield Rule.GIVEN, front
    rng = np.random.default_rng(0)
    while True:
        for noise in (0.01, 0.5, 1.5):
            for rule in rules:
                yield rule, 1 + noise * rng.random(n)


def _patch_is_too_wide(scopes: Scopes) -> bool:
    """Whether a patch of the graph is already too wide. A trial on all of it can take seconds."""
    degrees = np.bincount(scopes.members, minlength=len(scopes.cards)) * (scopes.cards > 1)
    patch = scopes.among(nearby(*scopes, int(degrees.argmax()))[:PROBE])
    return find_order(patch, 0.1, HOPELESS / 1e2) is None
