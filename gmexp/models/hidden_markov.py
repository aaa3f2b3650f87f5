"""A hidden Markov chain in the user's labels: its fit, its chain engine, and its plain form."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import count, islice
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from gmexp._base.checks import check_count, generator
from gmexp._base.errors import DataError, ModelError, warn
from gmexp._base.memory import check_memory
from gmexp._base.types import Floats
from gmexp.data.bags import Part, example_shards, over_examples, pilot
from gmexp.data.labels import Labels
from gmexp.data.shards import is_dask
from gmexp.data.tokens import as_sequences, split_by_lengths, warn_if_bare
from gmexp.inference.chains.engine import Chains
from gmexp.learning.chains.baum_welch import PILOT, BaumWelch, Flaws
from gmexp.learning.chains.emissions import log
from gmexp.learning.chains.markov import Markov, Shard
from gmexp.learning.chains.markov_parameters import blank_emission, by_label, check_alike, checked
from gmexp.learning.chains.observations import Observations, join_symbols
from gmexp.optimize.report import FitReport

OWNER = "y"


class HiddenMarkov:
    """An HMM's start, transitions and emission. It is immutable.

    `zeros` masks the probabilities that were declared to be 0; by default, all that are 0.
    """

    def __init__(
        self, parameters: Markov, labels: Labels, zeros: Mapping[str, Any] | None = None
    ) -> None:
        if len(labels) != len(parameters.start):
            raise ModelError(f"there are {len(labels)} labels for {len(parameters.start)} states")
        self._parameters, self.labels = parameters, labels
        self.start, self.transitions, self._emission, _ = parameters
        tables = parameters.tables()
        if zeros is None:
            zeros = {name: table == 0 for name, table in tables.items() if not table.all()}
        if any(name not in tables or np.shape(zeros[name]) != tables[name].shape for name in zeros):
            raise ModelError("the declared zeros do not have the shapes of the probabilities")
        self._zeros = {name: np.asarray(mask, bool) for name, mask in zeros.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles, like older files, have no declared zeros."""
        HiddenMarkov.__init__(self, state["_parameters"], state["labels"], state.get("_zeros"))
        vars(self).update(state)

    @classmethod
    def from_parameters(
        cls, start: Any, transitions: Any, states: Any = None, symbols: Any = None, **emission: Any
    ) -> Self:
        """Return the model with these parameters, as `HMM.from_parameters` takes them."""
        labels = None if states is None else Labels(states, OWNER)
        reader = None if symbols is None else Observations.from_state({"symbols": symbols})
        if reader and emission.get("probabilities") is None:
            raise ModelError("symbols name the columns of probabilities, which are not given")
        given = {"start": start, "transitions": transitions, **emission}
        given, order = by_label(given, labels and labels.values, reader and reader.names())
        parameters = checked(given.pop("start"), given.pop("transitions"), given, reader)
        if order:
            reader = replace(parameters.emission.reader, order=order)
            parameters = parameters._replace(emission=replace(parameters.emission, reader=reader))
        return cls(parameters, labels or Labels(range(len(parameters.start)), OWNER))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Undo `get_state`, with the same checks."""
        reader = Observations.from_state(state["observations"])
        parameters = checked(state["start"], state["transitions"], state["emission"], reader)
        return cls(parameters, Labels(state["classes"], OWNER), state.get("zeros"))

    @staticmethod
    def sequences(
        X: Any, y: Any, lengths: Any, model: "HiddenMarkov | None", emission: Any = None
    ) -> tuple[Any, Any]:
        """Return `X` and `y` as lists of sequences, cut by `lengths` if that is given.

        `model`, or else `emission`, says whether a bare 2-D array has two readings.
        """
        if lengths is not None:
            return split_by_lengths(X, y, lengths)
        if isinstance(X, np.ndarray) and _are_lengths(y, len(X)):
            raise DataError("y looks like the sequences' lengths; pass them by name, as lengths=")
        if type(X) is list and len(X) > 20 and model is None and all(map(_is_one_number, X)):
            warn("every sequence in X has one step; give [X] if they form one", UserWarning)
        width = model._emission.reader.columns if model else None
        advice = ", or lengths= as in hmmlearn"
        warn_if_bare(X, y, 1 if emission == "categorical" else width, advice)
        return list(X) if isinstance(X, np.ndarray) and X.ndim == 2 else X, y

    @classmethod
    def fit(
        cls,
        X: Any,
        y: Any,
        earlier: "HiddenMarkov | None",
        *,
        n_states: int,
        emission: Any,
        covariance: str,
        pseudocount: float,
        n_init: int,
        tol: float,
        max_iter: int,
        n_jobs: int | None,
        random_state: Any,
    ) -> tuple[Self, FitReport]:
        """A new model, by counting or by EM, from an `earlier` one if any. Options are `HMM`'s."""
        _check_options(n_states, n_init, covariance, pseudocount)
        if covariance == "full" and emission != "gaussian":
            warn(f'covariance="full" is ignored, as emission is {emission!r}', UserWarning)
        workers, named, symbols = example_shards(X, y) if is_dask(X) else None, [], []
        if workers is not None:
            X, y = pilot(workers, PILOT)
            named, symbols = workers.total(_distinct_values, emission == "categorical")
        sequences, ragged = as_sequences(X)
        column = None if y is None else ragged.join(y)
        if not ragged.n_tokens:
            raise DataError("there is nothing to fit: no sequence has an observation")
        if earlier:
            reader, labels = earlier._emission.reader, earlier.labels
            check_alike(earlier._parameters, n_states, emission, covariance)
        else:
            seen = [symbols] if symbols else sequences
            reader = Observations.learn(deepcopy(emission), seen, ragged)
            labels = _name_states(np.fromiter(named, object) if named else column, n_states)
        values = reader.values(sequences, ragged)
        if np.isnan(values).all():
            raise DataError("there is nothing to fit: every observation is missing")
        states = None if column is None else labels.encode(column, ragged.place)
        zeros = earlier._zeros if earlier else {}
        if not earlier and isinstance(emission, str):
            reader = reader.standardized(values)
        if earlier:
            first = earlier._parameters
        else:
            first = Markov.blank(blank_emission(reader, emission, covariance, n_states), n_states)
        prior: dict[str, Any] = dict.fromkeys(first.tables() if pseudocount else (), pseudocount)
        prior |= {name: pseudocount * ~zeros[name] for name in prior if name in zeros}
        learner = BaumWelch(Shard(values, ragged.lengths, states), n_states, n_jobs, prior)
        if workers is not None:
            learner.spread(workers.map(_read_part, reader, labels))
        parameters, report, flaws = learner.solve(
            first, None if earlier else {}, n_init, generator(random_state), tol, max_iter
        )
        if parameters.emission.collapsed():
            report = replace(report, reason=f"{report.reason}, with a variance held at its floor")
        model = cls(parameters, labels, zeros)
        model._warn_of(flaws)
        return model, report

    def _warn_of(self, flaws: Flaws) -> None:
        """Warn of a fit that its report calls converged, but that should not be trusted."""
        flaws.warn(self.labels.values, "lower n_states")
        if self._emission.collapsed():
            warn(
                "a variance collapsed to its floor, so the log-likelihood means little: a state "
                "has too few distinct values, or a column is constant in it or follows from the "
                'others. Lower n_states, drop that column, or use emission="categorical"'
            )
        for name, mask in self._zeros.items():
            if (broken := mask & (self._parameters.tables()[name] > 0)).any():
                place = np.argwhere(broken)[0].tolist()
                warn(f"{name}{place} was declared 0, but y has it, so it is 0 no more", UserWarning)
                self._zeros[name] = mask & ~broken

    def chains(self, X: Any, y: Any = None, n_jobs: int | None = None) -> Chains:
        """The engine for some sequences, with the states that `y` gives clamped."""
        sequences, ragged = as_sequences(X)
        values = self._emission.reader.values(sequences, ragged)
        states = None if y is None else self.labels.encode(ragged.join(y), ragged.place)
        return self._parameters.chains(values, ragged.lengths, states, n_jobs)

    def log_prob(self, X: Any, y: Any = None, n_jobs: int | None = None) -> Floats:
        """The log-likelihood of each sequence of a list or a Dask Bag."""
        if is_dask(X):
            return over_examples(self.log_prob, X, y)
        return self.chains(X, y, n_jobs).log_partition()

    def sample(self, length: int, seed: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """One sequence's observations, and its states."""
        observations, states = self._parameters.sample(
            check_count(length, "length"), generator(seed)
        )
        return observations, self.labels.array.take(states)

    def emission_parameters(self) -> dict[str, np.ndarray]:
        """Return the emission's arrays by name, with a row for each state, and any `symbols`."""
        reader, found = self._emission.reader, self._emission.parameters()
        if reader.symbols:
            return found | {"symbols": reader.symbols.array}
        # Flat observations have no axis of columns, and nor do their parameters.
        return found if reader.shape else {name: value[:, 0] for name, value in found.items()}

    def get_state(self) -> dict[str, Any]:
        """Plain values and arrays, for a file."""
        return {
            "classes": list(self.labels.values),
            "observations": self._emission.reader.get_state(),
            "start": self.start,
            "transitions": self.transitions,
            "emission": self._emission.parameters(),
            "zeros": self._zeros,
        }

    def as_field(self) -> tuple[Any, dict[str, Any]]:
        """The `emission` and the state of the `ConditionalField` with the same p(states | X)."""
        reader, weights = self._emission.weights()
        return "categorical" if reader.symbols else deepcopy(reader.likelihood), {
            "classes": self.labels.values,
            "observations": reader.get_state(),
            "nodes": {"weights": weights},
            "start": log(self.start),
            "transitions": log(self.transitions),
            "edges": [],
            "kinds": [None],
            "symmetric": False,
        }


def _read_part(part: Part, reader: Observations, labels: Labels) -> Shard:
    sequences, ragged = as_sequences(part.X)
    values = reader.values(sequences, ragged) if ragged.n_tokens else np.empty(0)
    states = None if part.y is None else labels.encode(ragged.join(part.y), ragged.place)
    return Shard(values, ragged.lengths, states)


def _distinct_values(part: Part, symbols: bool) -> tuple[list[Any], list[Any]]:
    """A partition's labels, and its observations if they are `symbols`. Those of two add up."""
    sequences, ragged = as_sequences(part.X)
    labels = [] if part.y is None else pd.unique(ragged.join(part.y)).tolist()
    return labels, pd.unique(join_symbols(sequences)).tolist() if symbols else []


def _are_lengths(y: Any, n_steps: int) -> bool:
    whole = isinstance(y, list | tuple | np.ndarray) and getattr(y, "ndim", 1) == 1
    return whole and all(isinstance(n, Integral) for n in y) and 0 < sum(y) == n_steps


def _is_one_number(row: Any) -> bool:
    return type(row) is list and len(row) == 1 and isinstance(row[0], Real)


def _name_states(column: np.ndarray | None, n_states: int) -> Labels:
    """The labels in `y`, and as many of the integers from 0 as there are other states."""
    unlabelled = column is None or pd.isna(column).all()
    named = () if unlabelled else Labels.discover(column, OWNER).values
    if len(named) > n_states:
        raise DataError(f"y has {len(named)} different labels, and n_states is {n_states}")
    spare = islice((k for k in count() if k not in named), n_states - len(named))
    return Labels.discover([*named, *spare], OWNER)


def _check_options(n_states: int, n_init: int, covariance: str, pseudocount: float) -> None:
    size = check_count(n_states, "n_states", 1)
    check_memory(16 * size**2, f"fitting the transitions of {size:,} states", "lower n_states")
    check_count(n_init, "n_init", 1)
    if covariance not in ("diag", "full"):
        raise ModelError(f'covariance is {covariance!r}; give "diag" or "full"')
    if not isinstance(pseudocount, Real) or not 0 <= pseudocount < np.inf:
        raise ModelError(f"pseudocount is {pseudocount!r}; give a number, zero or more")
