"""How an exact query will run: on which tree, how many rows at once, and in what memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gmexp._base.errors import TooLargeError
from gmexp._base.memory import check_memory, in_bytes
from gmexp._base.types import Floats
from gmexp._core.tables.junction import Propagator
from gmexp.structure.buckets import EFFORT_ONCE, BucketTree, greedy_order, shared_tree, tree_given
from gmexp.structure.cliques import CliqueTable
from gmexp.structure.ordering import HOPELESS

MAX_LANES = 128  # as in messages.pxd
CACHE = 2**17  # entries of messages that a block of lanes aims to stay within
MAX_CACHED = 2**26  # entries up to which a workspace is kept for the next query
BUCKET_COST = 150  # the set-up of one bucket, in table entries
REPLAN_COST = 1_500  # a new tree, in table entries for each member of a scope
SMALL = 2**16  # table entries of a whole pass that is quicker than any pruning
ADVICE = 'try method="bp", or "mini_bucket" for a query, or "pseudolikelihood" to fit an MRF'


class Schedule(NamedTuple):
    tree: BucketTree
    room: int
    spare_room: int
    lanes: int = 1

    @property
    def memory(self) -> int:
        return 8 * self.lanes * (self.room + self.spare_room)

    def widened(self, most: int, memory_limit: float) -> "Schedule":
        """A copy with as many lanes (rows run at once) as fit the cache and `memory_limit`."""
        wanted = min(max(CACHE // self.room // 32 * 32, 16), MAX_LANES, most)
        return self._replace(lanes=max(1, int(min(wanted, memory_limit / self.memory))))

    @contextmanager
    def workspace(self) -> Iterator[Propagator]:
        """A `Propagator` for this thread alone, reused by later queries: allocation is slow."""
        tree, lanes = self.tree, self.lanes
        room, spare_room = self.room * lanes, self.spare_room * lanes
        try:
            space = tree.idle.pop()
        except IndexError:
            space = None
        if (
            not space
            or space.room < room
            or space.spare_room < spare_room
            or space.most_lanes < lanes
        ):
            check_memory(room + spare_room, "exact inference", ADVICE)  # whatever `memory_limit`
            space = Propagator(tree, room, spare_room, lanes)
        yield space
        if space.room <= MAX_CACHED:
            tree.idle.append(space)


def for_evidence(
    cliques: CliqueTable, observed: np.ndarray, memory_limit: float, repeats: int = 1
) -> Schedule:
    """The schedule for `repeats` queries that each observe at least the `observed` mask."""
    tree = cliques.plan(shared_tree)
    schedule, work = None, HOPELESS
    worth_replanning = REPLAN_COST * (len(cliques.members) + 500) / repeats
    if tree is not None:
        schedule, work = Schedule(tree, tree.room, tree.spare_room), tree.work
        if work < worth_replanning and schedule.memory <= memory_limit:
            return schedule
        cards = _cards_left(tree, 1.0 - observed)
        messages = tree.message_sizes(cards)
        work = float(messages @ cards)
        if schedule.memory > min(memory_limit, 8 * MAX_CACHED):
            schedule = Schedule(tree, *tree.rooms(messages))
    fits = schedule is not None and schedule.memory <= memory_limit
    if observed.any() and (work > worth_replanning or not fits):
        better = tree_given(cliques, observed, EFFORT_ONCE * repeats, work)
        if better and (not fits or better.memory <= memory_limit):
            schedule = Schedule(better, better.room, better.spare_room)
    if schedule is None or schedule.memory > memory_limit:
        raise too_large(schedule, memory_limit)
    return schedule


def too_large(schedule: Schedule | None, memory_limit: float) -> TooLargeError:
    need = "more memory than any machine has"
    if schedule is not None:
        need = f"{in_bytes(schedule.memory)} (a clique of {schedule.tree.width} variables)"
    return TooLargeError(
        f"exact inference needs {need}, over memory_limit={in_bytes(memory_limit)}; {ADVICE}"
    )


def is_small(cliques: CliqueTable, memory_limit: float) -> bool:
    """Whether the whole tree is so cheap that pruning could not pay."""
    return memory_limit >= 32 * SMALL and (cliques.base or cliques).plan(_is_small)


def _is_small(cliques: CliqueTable) -> bool:
    most = SMALL - 2 * BUCKET_COST * len(cliques.cards)
    return most > 0 and greedy_order(cliques, cliques.cards, most) is not None


def cost_given(cliques: CliqueTable, observed: np.ndarray, memory_limit: float) -> float:
    """The table entries of a pass on the shared tree; infinite if it would not fit in memory."""
    if (tree := cliques.plan(shared_tree)) is None:
        return np.inf
    cards = _cards_left(tree, 1.0 - observed)
    messages = tree.message_sizes(cards)
    if 8 * sum(tree.rooms(messages)) > memory_limit:
        return np.inf
    return float(messages @ cards) + BUCKET_COST * len(cards)


def for_rows(
    cliques: CliqueTable, missing: Floats, n_rows: int, memory_limit: float
) -> tuple[Schedule | None, float]:
    """A schedule, and a row's cost in table entries, given each variable's `missing` rate.

    Lanes vectorise but keep every table whole, and one row at a time slices them. None means that
    the model is so wide that each row needs a tree for its own missing values.
    """
    tree = cliques.plan(shared_tree)
    try:
        single = for_evidence(cliques, missing == 0, memory_limit, n_rows)
    except TooLargeError:
        return None, REPLAN_COST * (len(cliques.members) + 500)
    cards = _cards_left(single.tree, missing)
    cost = float(single.tree.message_sizes(cards) @ cards) + BUCKET_COST * len(cards)
    if tree is not None:
        wide = Schedule(tree, tree.room, tree.spare_room).widened(n_rows, memory_limit)
        wide_cost = tree.work / 2 + BUCKET_COST * len(cards) / wide.lanes
        if wide.lanes > 1 and wide_cost < cost:
            return wide, wide_cost
    return single, cost


def _cards_left(tree: BucketTree, missing: Floats) -> Floats:
    """Each bucket's expected number of states, counting an observed variable as having one."""
    return 1 + (tree.free_cards - 1) * np.append(missing[tree.variables], 0)
