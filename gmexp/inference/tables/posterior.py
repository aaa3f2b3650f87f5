"""A discrete model's answer to one query, in the user's labels."""

from collections.abc import Callable, Sequence
from operator import getitem

import numpy as np
import pandas as pd
from scipy.special import entr

from gmexp._base import html
from gmexp._base.caching import cached_property
from gmexp._base.checks import check_count, check_draws
from gmexp._base.errors import DataError, listing
from gmexp._base.memory import check_table
from gmexp._base.types import Codes, Floats, Label, Seed
from gmexp.data.frames import product_index
from gmexp.data.states.variables import Variables
from gmexp.inference.engine import Solution, warn_unconverged
from gmexp.inference.explanations import best, information, sensitivity
from gmexp.inference.explanations.entropy import joint_entropy
from gmexp.inference.explanations.marginal import Query
from gmexp.inference.posterior import Posterior

from .exact import Exact
from .solutions import PrunedSolution


class DiscretePosterior(Posterior):
    """The distribution of discrete variables, given evidence."""

    _HEADINGS = "state", "probability"

    def __init__(
        self,
        solution: Solution,
        variables: Variables,
        normaliser: Callable[[], float],
        mode: Callable[[], Codes] | None = None,
        query: Query | None = None,
    ) -> None:
        """`mode` replaces the solution's, where that would count auxiliary variables."""
        super().__init__(solution, variables.positions, normaliser)
        self._variables, self._mode = variables, mode or solution.mode
        self._query = query

    def marginal(self, *variables: Label) -> pd.Series:
        """The probabilities of one variable's states, or of several variables' joint states."""
        chosen = self._chosen(variables)
        labels = (self._variables.labels_at(position).index for position in chosen)
        levels = [index.set_names([v]) for index, v in zip(labels, variables, strict=True)]
        if len(chosen) == 1:
            return pd.Series(self._marginal(chosen[0]), levels[0], copy=False)
        shape = list(map(len, levels))
        check_table(shape, "the joint marginal", 2 + len(shape) / 8)
        return pd.Series(self._solution.joint(chosen).ravel(), product_index(levels))

    def marginals(self) -> dict[Label, Floats]:
        """Every variable's probabilities, in the order of its states."""
        parts = map(self._marginals.copy().__getitem__, self._variables.spans)
        return dict(zip(self._positions, parts, strict=True))

    def mode(self, *variables: Label) -> dict[Label, Label]:
        """The most probable joint state of all the variables, or of those named.

        The others are then summed out, so this marginal MAP need not be part of the whole mode.
        """
        if variables:
            return self.modes(1, *variables)[0][0]
        return self._variables.assignment(self._watched(self._mode()))

    def modes(self, k: int, *variables: Label) -> list[tuple[dict[Label, Label], float]]:
        return self._most_probable(self._named(variables), k)

    def entropy(self, *variables: Label) -> float:
        query, chosen = self._exact_query, self._named(variables)
        if len(variables) == 1:
            return float(entr(self.marginal(*variables).to_numpy()).sum())
        return joint_entropy(query, chosen)

    def sensitivity(self, target: Label, state: Label) -> pd.DataFrame:
        labels = self._variables.labels[position := self._target(target)]
        if (code := labels.code(state)) < 0:
            raise DataError(f"sensitivity needs a state of {target!r}: {listing(labels.values)}")
        return sensitivity.sensitivity(self._exact_query, self._variables, position, code)

    def sample(self, n: int, *, seed: Seed = None) -> pd.DataFrame:
        """`n` rows drawn from this distribution."""
        draws = self._solution.sample(sample_size(n, self._variables), seed)
        return self._variables.frame(self._watched(draws))

    @property
    def _exact_query(self) -> Query:
        if self._query is None or not isinstance(self._query.engine, Exact):
            raise self._needs_exact()
        return self._query

    @property
    def _observed(self) -> np.ndarray:
        return self._exact_query.evidence[: len(self._positions)] >= 0

    def _most_probable(self, chosen: Sequence[int], k: int) -> list[tuple[dict, float]]:
        found = best.most_probable(self._exact_query, chosen, check_count(k, "k", 1))
        names = [self._variables.names[v] for v in chosen]
        labels = [self._variables.labels[v].values for v in chosen]
        return [
            (dict(zip(names, map(getitem, labels, codes.tolist()), strict=True)), log_probability)
            for codes, log_probability in found
        ]

    def _information(self, target: int) -> Floats:
        probabilities = self.marginal(self._variables.names[target]).to_numpy()
        return information.label_information(self._exact_query, target, probabilities)

    def _findings(self) -> list[int]:
        return sorted({*self._exact_query.soft, *np.flatnonzero(self._observed).tolist()})

    def _without(self, finding: int) -> Posterior:
        query = self._exact_query.without(finding)
        solution = query.engine.run(query.evidence)
        return DiscretePosterior(solution, self._variables, self._normaliser)

    def _watched(self, codes: Codes) -> Codes:
        if self._solution.cut_short:
            warn_unconverged(self._solution.method)
        return codes

    def _marginal(self, variable: int) -> Floats:
        if isinstance(self._solution, PrunedSolution):
            found = self._solution.marginal(variable)
        else:
            found = self._unscaled[self._variables.spans[variable]]
        return found / np.add.reduceat(found, [0])

    @cached_property
    def _unscaled(self) -> Floats:
        return self._solution.marginals()

    @cached_property
    def _marginals(self) -> Floats:
        marginals, starts = self._unscaled, self._variables.starts
        marginals = marginals[: starts[-1]]
        # After rounding, so that an observed state has exactly 1.
        return marginals / np.add.reduceat(marginals, starts[:-1]).repeat(self._variables.cards)

    def _cells(self, variable: Label, marginal: Floats) -> list[str]:
        series = self.marginal(variable)
        likeliest = series.iloc[sorted((-marginal).argsort(kind="stable")[: html.MOST_LABELS])]
        more = ["&hellip;"] * (len(series) > html.MOST_LABELS)
        states = "<br>".join([*map(html.text, likeliest.index), *more])
        return [states, "<br>".join(map(html.bar, likeliest))]


def sample_size(n: int, variables: Variables) -> int:
    """Return `n` as an int, if so many rows of state codes, and then of labels, fit in memory."""
    n_numeric = sum(labels.array.dtype.kind in "if" for labels in variables.labels)
    return check_draws(
        n, (5 * len(variables.labels) + 7 * n_numeric + 4 * variables.n_auxiliary) / 8
    )
