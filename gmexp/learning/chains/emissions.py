"""What each hidden state emits: its scores, the statistics that refit it, and its draws.

`Natural` serves any likelihood. The others are closed forms, which also sum out a part of a
vector, and keep their digits far from the origin.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from operator import iadd
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse

from gmexp._base.errors import ModelError
from gmexp._base.threads import spans
from gmexp._base.types import Codes, Floats
from gmexp._core.chains import emissions as compiled
from gmexp.likelihoods import MultivariateNormal, Normal

from .observations import Observations

Arrays = dict[Any, Floats]  # parameters by name, with states along their first axes
Statistics = tuple[Floats, ...]  # those of two shards add up
UNSEEN = 1e-200  # a state with less weight than this keeps its parameters


@dataclass(frozen=True, eq=False)
class Emission:
    """A subclass's further fields are its parameters, with states along their first axes."""

    reader: Observations
    n_statistics: ClassVar[int] = 1

    @classmethod
    def blank(cls, reader: Observations, size: int) -> Self:
        """Return one with the same parameters in each of `size` states."""
        raise NotImplementedError

    def scores(self, values: np.ndarray) -> Floats:
        """log p(observation | state), as steps by states."""
        raise NotImplementedError

    def statistics(self, values: np.ndarray, posterior: Floats) -> Statistics:
        raise NotImplementedError

    def updated(self, statistics: Statistics, prior: Mapping[Any, Any]) -> Self:
        """The M step. `prior` has the pseudocounts of any of `tables()`."""
        raise NotImplementedError

    def sample(self, states: Codes, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def weights(self) -> tuple[Observations, Any]:
        """A reader of features, and weights on them that give `scores` less what states share."""
        raise NotImplementedError

    def collapsed(self) -> bool:
        """Whether a variance is at its floor, where the likelihood would otherwise be unbounded."""
        return False

    def to_cluster(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The numbers, or the symbols, from which the states are first guessed."""
        return values

    def parameters(self) -> Arrays:
        return {name: value for name, value in vars(self).items() if name != "reader"}

    def tables(self) -> Arrays:
        """The parameters that are probabilities."""
        return self.parameters() if self.reader.symbols else {}

    def replaced(self, parameters: Mapping[Any, Any]) -> Self:
        return replace(self, **parameters)


@dataclass(frozen=True, eq=False)
class Symbols(Emission):
    probabilities: Floats  # (states, symbols)

    @classmethod
    def blank(cls, reader: Observations, size: int) -> Self:
        return cls(reader, np.full((size, reader.width), 1 / reader.width))

    def scores(self, values: np.ndarray) -> Floats:
        missing = np.zeros(len(self.probabilities))
        return np.vstack([log(self.probabilities.T), missing]).take(values, axis=0)

    def statistics(self, values: np.ndarray, posterior: Floats) -> Statistics:
        counts = np.zeros(self.probabilities.shape[::-1])
        compiled.count_symbols(values, posterior, counts)
        return (counts.T,)

    def updated(self, statistics: Statistics, prior: Mapping[Any, Any]) -> Self:
        found = frequencies(statistics[0] + prior.get("probabilities", 0), self.probabilities)
        return replace(self, probabilities=found)

    def sample(self, states: Codes, rng: np.random.Generator) -> np.ndarray:
        assert self.reader.symbols
        codes = np.empty(len(states), np.int64)
        for state, row in enumerate(self.probabilities):
            codes[states == state] = rng.choice(len(row), np.sum(states == state), p=row)
        return self.reader.symbols.array.take(codes)

    def weights(self) -> tuple[Observations, Any]:
        return self.reader, scipy.sparse.csr_array(log(self.probabilities.T))


@dataclass(frozen=True, eq=False)
class Natural(Emission):
    theta: Floats  # (states, copies, natural parameters)

    @classmethod
    def blank(cls, reader: Observations, size: int) -> Self:
        return cls(reader, np.tile(reader.likelihood.start, (size, reader.copies, 1)))

    def __post_init__(self) -> None:
        if not self.reader.likelihood.contains(self._flat).all():
            raise ModelError(f"theta is outside the domain of {self.reader.likelihood!r}")

    def scores(self, values: np.ndarray) -> Floats:
        scores = self.reader.features(values) @ self.weights()[1]
        scores += self.reader.log_base(values)[:, None]
        return scores

    def statistics(self, values: np.ndarray, posterior: Floats) -> Statistics:
        return (posterior.T @ self.reader.features(values),)

    def updated(self, statistics: Statistics, prior: Mapping[Any, Any]) -> Self:
        sums, theta = statistics[0].reshape(len(self._flat), -1), self._flat.copy()
        if (seen := sums[:, 0] > UNSEEN).any():
            theta[seen] = self.reader.likelihood.fit_moments(sums[seen, 1:] / sums[seen, :1])
        theta = np.where(self.reader.likelihood.contains(theta)[:, None], theta, self._flat)
        return replace(self, theta=theta.reshape(self.theta.shape))

    def sample(self, states: Codes, rng: np.random.Generator) -> np.ndarray:
        theta = self.theta[states].reshape(-1, self.theta.shape[2])
        return np.reshape(self.reader.likelihood.sample(theta, rng), (-1, *self.reader.shape))

    def weights(self) -> tuple[Observations, Any]:
        g = self.reader.likelihood.log_partition(self._flat)[0]
        return self.reader, np.column_stack([-g, self._flat]).reshape(len(self.theta), -1).T

    @property
    def _flat(self) -> Floats:
        return self.theta.reshape(-1, self.theta.shape[2])


@dataclass(frozen=True, eq=False)
class Counts(Emission):
    """Poisson, by its means, since a mean of 0 has no natural parameter."""

    rates: Floats  # (states, columns)
    n_statistics = 2

    @classmethod
    def blank(cls, reader: Observations, size: int) -> Self:
        return cls(reader, np.ones((size, reader.columns)))

    def scores(self, values: np.ndarray) -> Floats:
        scores = self._natural().scores(values)
        if not self.rates.all():
            scores[(values > 0) @ (self.rates == 0).T] = -np.inf
        return scores

    def statistics(self, values: np.ndarray, posterior: Floats) -> Statistics:
        known = values == values
        return posterior.T @ known.astype(float), posterior.T @ np.where(known, values, 0)

    def updated(self, statistics: Statistics, prior: Mapping[Any, Any]) -> Self:
        weights, sums = statistics
        rates = np.divide(sums, weights, out=self.rates.copy(), where=weights > UNSEEN)
        return replace(self, rates=rates)

    def sample(self, states: Codes, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(self.rates[states]).reshape(-1, *self.reader.shape)

    def weights(self) -> tuple[Observations, Any]:
        return self._natural().weights()

    def _natural(self) -> Natural:
        return Natural(self.reader, self.reader.likelihood.fit_moments(self.rates)[..., None])


@dataclass(frozen=True, eq=False)
class DiagonalNormal(Emission):
    """Statistics are about the current means. The reader's `unit` is the data's deviation."""

    means: Floats  # (states, columns)
    variances: Floats
    floor: ClassVar[float] = 1e-12  # of a variance, as a share of the data's
    n_statistics = 3

    @classmethod
    def blank(cls, reader: Observations, size: int) -> Self:
        ones = np.ones((size, reader.columns))
        return cls(reader, ones * reader.origin, ones * reader.unit**2)

    @staticmethod
    def from_regressions(blocks: Sequence[Floats]) -> tuple[Floats, Floats]:
        """The means and variances of linear Gaussian nodes. A variance of 0 gives NaN."""
        means, variances = np.stack(blocks, axis=2).swapaxes(0, 1)
        return means, np.where(variances > 1e-300, variances, np.nan)

    @staticmethod
    def as_regressions(means: Floats, variances: Floats) -> Sequence[Floats]:
        return list(np.stack([means.T, variances.T], axis=2))

    def scores(self, values: np.ndarray) -> Floats:
        return compiled.normal_scores(values, self.means, self.variances)

    def statistics(self, values: np.ndarray, posterior: Floats) -> Statistics:
        moments = np.zeros((values.shape[1], 3, len(self.means)))
        compiled.normal_moments(values, posterior, self.means.T.copy(), moments)
        return tuple(moments.transpose(1, 2, 0))

    def updated(self, statistics: Statistics, prior: Mapping[Any, Any]) -> Self:
        seen = statistics[0] > UNSEEN
        weights = np.where(seen, statistics[0], np.inf)
        shift, square = statistics[1] / weights, statistics[2] / weights
        least = np.minimum(self.floor * self.reader.unit**2, self.variances)
        variances = np.where(seen, np.maximum(square - shift**2, least), self.variances)
        return replace(self, means=self.means + shift, variances=variances)

    def sample(self, states: Codes, rng: np.random.Generator) -> np.ndarray:
        draws = rng.normal(self.means[states], np.sqrt(self.variances[states]))
        return draws.reshape(-1, *self.reader.shape)

    def weights(self) -> tuple[Observations, Any]:
        reader = replace(self.reader, likelihood=Normal())
        means, precisions = (
            (self.means - reader.origin) / reader.unit,
            reader.unit**2 / self.variances,
        )
        return Natural(reader, np.stack([precisions * means, -precisions / 2], axis=2)).weights()

    def collapsed(self) -> bool:
        return bool((self.variances <= self.floor * self.reader.unit**2).any())


@dataclass(frozen=True, eq=False)
class FullNormal(Emission):
    """As `DiagonalNormal`. EM replaces missing entries by their conditional moments."""

    means: Floats  # (states, columns)
    variances: Floats  # (states, columns, columns)
    floor: ClassVar[float] = 1e-8
    n_statistics = 3

    @classmethod
    def blank(cls, reader: Observations, size: int) -> Self:
        _, means, variances = vars(DiagonalNormal.blank(reader, size)).values()
        return cls(reader, means, variances[..., None] * np.eye(reader.columns))

    @staticmethod
    def from_regressions(blocks: Sequence[Floats]) -> tuple[Floats, Floats]:
        """The moments of nodes that each read all the earlier ones; NaN if nearly singular."""
        size, count = len(blocks[0]), len(blocks)
        means, roots = np.zeros((size, count)), np.zeros((size, count, count))
        for k, block in enumerate(blocks):
            means[:, k] = block[:, 0] + np.vecdot(block[:, 1:-1], means[:, :k])
            roots[:, k] = np.einsum("sa,sab->sb", block[:, 1:-1], roots[:, :k])
            is_clear = block[:, -1] > 1e-6 * np.vecdot(roots[:, k], roots[:, k])
            roots[:, k, k] = np.where(is_clear, np.sqrt(block[:, -1]), np.nan)
        return means, roots @ roots.mT

    @staticmethod
    def as_regressions(means: Floats, variances: Floats) -> Sequence[Floats]:
        roots = np.linalg.cholesky(variances)
        noise = np.einsum("kaa->ka", roots)
        residuals = noise[..., None] * np.linalg.inv(roots)
        intercepts = np.einsum("kab,kb->ka", residuals, means)
        return [
            np.column_stack([intercepts[:, k], -residuals[:, k, :k], noise[:, k] ** 2])
            for k in range(means.shape[1])
        ]

    def scores(self, values: np.ndarray) -> Floats:
        scores = np.zeros((len(values), len(self.means)))
        for rows, _, whitener, white in self._whitened(values):
            volume = np.log(np.einsum("kaa->ka", whitener) / np.sqrt(2 * np.pi)).sum(axis=1)
            scores[rows] = volume - np.einsum("kan,kan->nk", white, white) / 2
        return scores

    def statistics(self, values: np.ndarray, posterior: Floats) -> Statistics:
        weights, sums = np.zeros(len(self.means)), np.zeros(self.means.shape)
        scatter = np.zeros(self.variances.shape)
        for rows, known, whitener, white in self._whitened(values):
            own = posterior[rows].T
            total, weighted = own.sum(axis=1), white * own[:, None]
            loadings = self.variances[:, :, known] @ whitener.mT  # E[x - mean] = loadings @ white
            weights += total
            sums += np.einsum("kab,kb->ka", loadings, weighted.sum(axis=2))
            scatter += loadings @ (weighted @ white.mT) @ loadings.mT
            unexplained = (self.variances - loadings @ loadings.mT) * np.outer(~known, ~known)
            scatter += total[:, None, None] * unexplained
        return weights, sums, scatter

    def updated(self, statistics: Statistics, prior: Mapping[Any, Any]) -> Self:
        seen = statistics[0] > UNSEEN
        weights = np.where(seen, statistics[0], np.inf)[:, None]
        shift = statistics[1] / weights
        found = statistics[2] / weights[..., None] - shift[:, :, None] * shift[:, None]
        spreads, axes = np.linalg.eigh(found / self._units)
        found += axes * (self.floor - spreads).clip(0)[:, None] @ axes.mT * self._units
        variances = np.where(seen[:, None, None], (found + found.mT) / 2, self.variances)
        return replace(self, means=self.means + shift, variances=variances)

    def sample(self, states: Codes, rng: np.random.Generator) -> np.ndarray:
        draws = rng.standard_normal((len(states), self.reader.columns))
        for state, root in enumerate(np.linalg.cholesky(self.variances)):
            draws[states == state] = self.means[state] + draws[states == state] @ root.T
        return draws.reshape(-1, *self.reader.shape)

    def weights(self) -> tuple[Observations, Any]:
        likelihood = MultivariateNormal(self.reader.columns)
        reader = replace(self.reader, likelihood=likelihood)
        precisions: Any = np.linalg.inv(self.variances / self._units)
        h = np.einsum("kab,kb->ka", precisions, (self.means - reader.origin) / reader.unit)
        return Natural(reader, likelihood.from_information(h, precisions)[:, None]).weights()

    def collapsed(self) -> bool:
        return bool(np.linalg.eigvalsh(self.variances / self._units).min() < 2 * self.floor)

    @property
    def _units(self) -> Floats:
        return np.outer(self.reader.unit, self.reader.unit)

    def _whitened(self, values: Floats) -> Iterator[tuple[Any, np.ndarray, Floats, Floats]]:
        """For blocks of rows that know the same columns, their residuals under each state."""
        present = values == values
        groups = [np.arange(len(values))] if len(values) else []
        if not present.all():
            order = np.lexsort(np.packbits(present, axis=1).T)
            groups = np.split(
                order, np.flatnonzero(np.diff(present[order], axis=0).any(axis=1)) + 1
            )
        for group in groups:
            known = present[group[0]]
            if not known.any():
                continue
            whitener = np.linalg.inv(np.linalg.cholesky(self.variances[:, known][:, :, known]))
            for span in spans(len(group), max(2**16 // self.means.size, 128)):
                columns = np.ascontiguousarray(values[group[span]].T[known])
                yield (
                    group[span],
                    known,
                    whitener,
                    whitener @ (columns - self.means[:, known, None]),
                )


@dataclass(frozen=True, eq=False)
class Several(Emission):
    """Independent parts, whose values lie side by side. A parameter's key is (part, name)."""

    parts: Sequence[Emission]

    @staticmethod
    def split(readers: Sequence[Observations], values: np.ndarray) -> Iterator[np.ndarray]:
        """Each reader's own values."""
        if len(readers) == 1:
            yield values
            return
        bounds = np.cumsum([reader.columns for reader in readers[:-1]], dtype=int)
        for reader, own in zip(readers, np.hsplit(values, bounds), strict=True):
            yield own.astype(np.int32).ravel() if reader.symbols else np.ascontiguousarray(own)

    def scores(self, values: np.ndarray) -> Floats:
        return reduce(iadd, (part.scores(own) for part, own in self._each(values)))

    def statistics(self, values: np.ndarray, posterior: Floats) -> Statistics:
        return sum((part.statistics(own, posterior) for part, own in self._each(values)), ())

    def updated(self, statistics: Statistics, prior: Mapping[Any, Any]) -> Self:
        left = iter(statistics)
        parts = [
            part.updated(tuple(islice(left, part.n_statistics)), _own(prior, k))
            for k, part in enumerate(self.parts)
        ]
        return replace(self, parts=parts)

    def collapsed(self) -> bool:
        return any(part.collapsed() for part in self.parts)

    def to_cluster(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        each = [own for _, own in self._each(values)]
        numbers = [own for own in each if own.ndim == 2]
        return np.hstack(numbers) if numbers else each[rng.integers(len(each))]

    def parameters(self) -> Arrays:
        return {
            (k, n): x for k, part in enumerate(self.parts) for n, x in part.parameters().items()
        }

    def tables(self) -> Arrays:
        return {(k, n): x for k, part in enumerate(self.parts) for n, x in part.tables().items()}

    def replaced(self, parameters: Mapping[Any, Any]) -> Self:
        parts = [part.replaced(_own(parameters, k)) for k, part in enumerate(self.parts)]
        return replace(self, parts=parts)

    def _each(self, values: np.ndarray) -> Iterator[tuple[Emission, np.ndarray]]:
        return zip(
            self.parts, self.split([part.reader for part in self.parts], values), strict=True
        )


def _own(keyed: Mapping[Any, Any], part: int) -> dict[str, Any]:
    return {key[1]: value for key, value in keyed.items() if key[0] == part}


def log(probabilities: Floats) -> Floats:
    """Return the logarithms, with -inf for 0 and no warning."""
    return np.log(probabilities, out=np.full(probabilities.shape, -np.inf), where=probabilities > 0)


def frequencies(counts: Floats, otherwise: Floats) -> Floats:
    """Each row over its sum, or the row of `otherwise` where it has no counts."""
    totals = counts.sum(axis=-1, keepdims=True)
    return np.divide(counts, totals, out=otherwise.copy(), where=totals > UNSEEN)
