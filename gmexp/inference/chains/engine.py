"""Exact inference on a ragged batch of chains: the one engine of CRFs, HMMs and plain arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gmexp._base.checks import as_integers, as_scores, check_count, check_draws, seed_bits
from gmexp._base.errors import DataError, ImpossibleEvidenceError, ModelError, TooLargeError, figure
from gmexp._base.memory import check_memory, in_bytes
from gmexp._base.segments import starts_of
from gmexp._base.threads import share
from gmexp._base.types import Codes, Floats, Seed
from gmexp._core.chains import decoding, log_domain, scaled
from gmexp._core.chains.batch import Batch
from gmexp.data.tokens import Ragged

Result = TypeVar("Result")

TASK = 2**23  # multiplications that are worth handing to a thread
K_BEST_BYTES = 2**31


class Expectations(NamedTuple):
    """Each example's log-partition, and the gradients of their sum, shaped as the scores are."""

    log_partition: Floats
    unary: Floats
    pairwise: Floats | None


def check_tokens(tokens: int, states: int, arrays: float = 1) -> None:
    """Raise TooLargeError unless memory holds this many arrays of shape (tokens, states)."""
    work = f"inference on {tokens:,} tokens with {states:,} labels"
    check_memory(arrays * tokens * states, work, "give fewer or shorter sequences at once")


def _read_scores(values: ArrayLike, name: str, copy: bool) -> Floats:
    if np.ma.is_masked(values):
        raise ModelError(f"{name} has masked entries; fill them, with -inf for what is impossible")
    scores = as_scores(values, name)
    return scores.copy() if copy else scores


class Chains:
    """Chains of log-potentials, laid end to end.

    `unary` is (tokens, K), and `lengths` cuts it into chains, which may be empty; None is one
    chain. `pairwise[previous, current]` is (K, K), or (edges, K, K) with each chain's
    `length - 1` edges in turn. `labels` clamps each token whose entry is not -1. Where tokens
    share a few rows of scores, `rows` says which each has, and stands for `unary[rows]`.

    A chain with no possible labelling has log-partition -inf, gradients 0 and labels -1.
    Results are the same for every `n_jobs`. The scores are copied; with `copy=False` they are
    not, and the caller must leave them unchanged.
    """

    converged = True

    def __init__(
        self,
        unary: ArrayLike,
        pairwise: ArrayLike,
        lengths: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        *,
        rows: ArrayLike | None = None,
        n_jobs: int | None = None,
        copy: bool = True,
    ) -> None:
        self.unary = _read_scores(unary, "unary", copy)
        self.pairwise = _read_scores(pairwise, "pairwise", copy)
        if self.unary.ndim != 2 or not self.unary.shape[1]:
            raise ModelError(f"unary has shape {self.unary.shape}; it must be (tokens, states)")
        tokens, states = self.unary.shape
        self.rows = None if rows is None else as_integers(rows, "rows", 0, tokens - 1, np.int32)
        tokens = tokens if self.rows is None else len(self.rows)
        self.shape = tokens, states
        self.lengths = as_integers([tokens] if lengths is None else lengths, "lengths", 0, tokens)
        self.ragged = Ragged(self.lengths)
        self.starts = self.ragged.starts
        if self.starts[-1] != tokens:
            raise DataError(f"lengths sum to {self.starts[-1]}, and unary has {tokens} rows")
        n_edges = tokens - int(np.count_nonzero(self.lengths))
        shapes = (states, states), (n_edges, states, states)
        if self.pairwise.shape not in shapes:
            raise ModelError(
                f"pairwise has shape {self.pairwise.shape}; it must be {shapes[0]} or {shapes[1]}"
            )
        shared = self.pairwise.ndim == 2
        self.edge_starts = None if shared else starts_of(np.maximum(self.lengths - 1, 0))
        self.labels = (
            None if labels is None else as_integers(labels, "labels", -1, states - 1, np.int32)
        )
        if self.labels is not None and len(self.labels) != tokens:
            raise DataError(f"there are {len(self.labels)} labels for {tokens} tokens")
        self.n_jobs = n_jobs

    def log_partition(self) -> Floats:
        """Return each chain's log-partition, as (chains,)."""
        found = np.empty(len(self.lengths))

        def task(batch: Batch, run: slice) -> None:
            scaled.smooth(batch, found[run], None, None)
            log_domain.forward(batch, found[run], None)

        self._share(task)
        return found

    def expectations(self, *, pairwise: bool = True, by_chain: bool = False) -> Expectations:
        """Return log-partitions and marginals, by forward-backward. A shared table's are summed.

        With `by_chain`, they are summed within each chain only, as (chains, K, K).
        """
        check_tokens(*self.shape)
        found, marginals = np.empty(len(self.lengths)), np.empty(self.shape)
        shared = self.edge_starts is None
        edges = np.empty_like(self.pairwise) if pairwise and not shared else None
        if by_chain := by_chain and pairwise and shared:
            work = f"a table for each of {len(found):,} chains"
            check_memory(2 * len(found) * self.pairwise.size, work, "give fewer at once")
            edges = np.zeros((len(found), *self.pairwise.shape))

        def task(batch: Batch, run: slice) -> Floats | None:
            if edges is None:
                pairs = np.zeros((1, *self.pairwise.shape)) if pairwise else None
            else:
                pairs = edges[run] if by_chain else edges
            scaled.smooth(batch, found[run], marginals, pairs)
            if (underflowed := np.isnan(found[run])).any():
                log_domain.forward(batch, found[run], marginals)
                log_domain.backward(batch, underflowed.view(np.uint8), marginals, pairs)
            return pairs

        parts = self._share(task)
        if pairwise and edges is None:
            edges = sum(part[0] for part in parts if part is not None) + np.zeros(1)
        return Expectations(found, marginals, edges)

    def filter(self) -> tuple[Floats, Floats]:
        """Return (chains,) log-partitions, and (tokens, K) marginals given the scores so far."""
        check_tokens(*self.shape)
        found, filtered = np.empty(len(self.lengths)), np.empty(self.shape)

        def task(batch: Batch, run: slice) -> None:
            scaled.filter(batch, found[run], filtered)
            underflowed = np.repeat(np.isnan(found[run]), self.lengths[run])
            log_domain.forward(batch, found[run], filtered)
            if underflowed.any():
                rows = filtered[self.ragged.rows(run)]
                np.exp(rows, out=rows, where=underflowed[:, None])

        self._share(task)
        return found, filtered

    def mode(self) -> tuple[Floats, Codes]:
        """Return the (chains,) highest scores and the (tokens,) labels, by Viterbi's algorithm."""
        check_tokens(int(self.lengths.max(initial=0)), self.shape[1], 0.5)
        scores, path = np.empty(len(self.lengths)), np.empty(self.shape[0], np.int32)
        self._share(lambda batch, run: decoding.viterbi(batch, scores[run], path))
        return scores, self._blank_impossible(path, scores)

    def k_best(self, k: int) -> tuple[Floats, Codes]:
        """Return (chains, k) scores, best first, and (k, tokens) labels. k may be reduced."""
        check_count(k, "k", 1)
        (tokens, states), longest = self.shape, int(self.lengths.max(initial=0))
        k = min(int(k), states ** min(longest, 64))
        needed = 4 * k * ((longest + 5) * states + tokens + 2 * len(self.lengths))
        if needed > K_BEST_BYTES:
            raise TooLargeError(
                f"the {figure(k)} best labellings need {in_bytes(needed)}, over the limit of "
                f"{K_BEST_BYTES >> 30} GiB; ask for fewer, or for fewer sequences at once"
            )
        scores, paths = np.empty((len(self.lengths), k)), np.empty((k, tokens), np.int32)
        self._share(lambda batch, run: decoding.k_best(batch, scores[run], paths))
        return scores, self._blank_impossible(paths, scores.T)

    def sample(self, n: int, seed: Seed = None) -> Codes:
        """Return (n, tokens) labels: independent draws from every chain."""
        n = check_draws(n, 2 * self.shape[0])
        key, paths = seed_bits(seed), np.empty((n, self.shape[0]), np.int32)
        found, log_filtered = self._log_filter()
        self._share(lambda batch, run: decoding.sample(batch, log_filtered, key, paths))
        return self._blank_impossible(paths, found)

    def split(self, values: Any) -> list[Any]:
        """Cut an array with one entry a token into a list with one piece for each chain."""
        return self.ragged.split(values)

    def check_possible(self, log_values: Floats) -> None:
        """Raise ImpossibleEvidenceError if any chain's log-partition or best score is -inf."""
        if log_values.min(initial=0) == -np.inf:
            place = self.ragged.place(int(self.filter()[1].any(axis=1).argmin()))
            raise ImpossibleEvidenceError(
                f"{place} is impossible: every label that can be reached there is ruled out"
            )

    def vet(self, log_masses: Floats) -> None:
        """Another name for `check_possible`."""
        self.check_possible(log_masses)

    def _log_filter(self) -> tuple[Floats, Floats]:
        """As `filter`, with logs of the marginals, so that none underflows."""
        check_tokens(*self.shape)
        found, log_filtered = np.full(len(self.lengths), np.nan), np.empty(self.shape)
        self._share(lambda batch, run: log_domain.forward(batch, found[run], log_filtered))
        return found, log_filtered

    def _share(self, task: Callable[[Batch, slice], Result]) -> list[Result]:
        states = self.shape[1]
        tables = self.pairwise.reshape(-1, states, states)

        def start(run: slice) -> Result:
            starts = self.starts[run.start : run.stop + 1]
            edge_starts = None if self.edge_starts is None else self.edge_starts[run]
            return task(Batch(self.unary, tables, starts, edge_starts, self.labels, self.rows), run)

        size = max(TASK // (states + 12) ** 2, 8 * states)
        return share(start, self.ragged.runs(size), self.n_jobs)

    def _blank_impossible(self, paths: Codes, scores: Floats) -> Codes:
        if (impossible := scores == -np.inf).any():
            np.copyto(paths, -1, where=np.repeat(impossible, self.lengths, axis=-1))
        return paths
