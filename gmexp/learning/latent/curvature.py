"""The Laplace posterior's precision, `K^-1 + W`, factorised in whichever way is cheapest.

There are r functions at n points. `K` is their prior covariance, and `W` holds each point's r by r
Hessian. `Q` is `(K + W^-1)^-1`, so that the posterior covariance is `K - K Q K`.
"""

from itertools import combinations_with_replacement, product

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.matrices import PANEL_WIDTH, Cholesky, inner_products
from gmexp._base.threads import spans
from gmexp._base.types import Floats
from gmexp.potentials.expansion import ExactExpansion, InducingExpansion, symmetric_adjoint
from gmexp.potentials.inducing import check_inducing

from .process import Process

TINY = 1e-100  # a curvature below this is as good as none


class Curvature:
    """`volume` is what the log evidence loses for the posterior's being narrower than the prior."""

    volume: float

    def solve(self, residual: Floats, image: Floats) -> Floats:
        """`(I + W K)^-1 residual`, where `image` is `K residual`. All are (n, r)."""
        raise NotImplementedError

    def spread(self) -> Floats:
        """(n, r, r) covariances at the training points: twice the gradient of `volume` in `W`."""
        raise NotImplementedError

    def slopes(self, alpha: Floats, shift: Floats, in_points: bool) -> list[Floats]:
        """Each kernel's adjoint of `(alpha / 2 + shift).K alpha - volume`, with `W` held still."""
        raise NotImplementedError

    def explained(self, X: Floats) -> Floats:
        """(n, r, r): how much the data lowers the prior covariance at each row of `X`."""
        raise NotImplementedError


class _Dual(Curvature):
    def __init__(self, process: Process, expansions: list[ExactExpansion]) -> None:
        self.parts = list(zip(expansions, process.groups, strict=True))

    def slopes(self, alpha: Floats, shift: Floats, in_points: bool) -> list[Floats]:
        def slope(expansion: ExactExpansion, group: slice) -> Floats:
            a, u, trace = alpha[:, group], shift[:, group], self._trace(expansion, group)
            left, right = np.hstack([a + u, a]), np.hstack([a, u])
            return symmetric_adjoint(
                expansion.kernel,
                expansion.X,
                lambda rows: left[rows] @ right[: rows.stop].T - trace[rows, : rows.stop],
            )

        return [slope(*part) for part in self.parts]

    def _trace(self, expansion: ExactExpansion, group: slice) -> Floats:
        """The lower triangle of the sum of Q's n by n blocks for those functions."""
        raise NotImplementedError


class DenseCurvature(_Dual):
    """With `W = R R'` of rank q at each point, one factor of `B = I + R' K R`, of order n q."""

    def __init__(self, process: Process, expansions: list[ExactExpansion], hessian: Floats) -> None:
        super().__init__(process, expansions)
        values, vectors = np.linalg.eigh(hessian)
        felt = values > np.maximum(1e-14 * values[:, -1:], TINY)
        n, q = len(hessian), max(1, felt.sum(axis=1).max())
        roots = np.sqrt(np.where(felt, values, np.inf))[:, None, -q:]
        self.root = vectors[..., -q:] * np.where(felt[:, None, -q:], roots, 0)
        self.inverse_root = vectors[..., -q:] / roots
        matrix = np.zeros((q, n, q, n))
        for (expansion, group), (t, s), rows in product(
            self.parts, combinations_with_replacement(range(q), 2), spans(n, 64)
        ):
            upto = slice(rows.stop if s == t else n)
            block = self.root[rows, group, s] @ self.root[upto, group, t].T
            block *= expansion.gram[rows, upto]
            matrix[s, rows, t, upto] += block
        matrix.flat[:: n * q + 1] += 1
        self.factor = Cholesky(matrix.reshape(n * q, n * q))
        self.volume = self.factor.log_det / 2

    def solve(self, residual: Floats, image: Floats) -> Floats:
        solved = self.factor.solve(np.einsum("nas,na->sn", self.root, image).ravel())
        return residual - np.einsum("nas,sn->na", self.root, solved.reshape(-1, len(image)))

    def spread(self) -> Floats:
        seen = np.eye(self.root.shape[2]) - np.einsum("sntn->nst", self._inverse)
        return self.inverse_root @ seen @ self.inverse_root.mT

    def explained(self, X: Floats) -> Floats:
        n, r, q = self.root.shape
        columns = np.empty((len(X), r, q, n))
        for expansion, group in self.parts:
            cross = expansion.kernel(X, expansion.X)
            columns[:, group] = cross[:, None, None] * self.root[:, group].transpose(1, 2, 0)
        whitened = self.factor.whiten(columns.reshape(-1, q * n).T).T.reshape(len(X), r, -1)
        return whitened @ whitened.mT

    @cached_property
    def _inverse(self) -> Floats:
        n, _, q = self.root.shape
        return (self.factor.inverse() if q > 1 else self.factor.lower_inverse()).reshape(q, n, q, n)

    def _trace(self, expansion: ExactExpansion, group: slice) -> Floats:
        n, _, q = self.root.shape
        total = np.zeros((n, n))
        for rows, s, t in product(spans(n, 64), range(q), range(q)):
            block = self.root[rows, group, s] @ self.root[: rows.stop, group, t].T
            total[rows, : rows.stop] += block * self._inverse[s, rows, t, : rows.stop]
        return total


class SoftmaxCurvature(_Dual):
    """`W = diag(p) - p p'` needs one factor of order n for each class, and one to couple them.

    With `E_c = (K + diag(p_c)^-1)^-1` and `M` their sum, `Q_cd` is `[c = d] E_c - E_c M^-1 E_d`.
    """

    def __init__(self, process: Process, expansions: list[ExactExpansion], mu: Floats) -> None:
        super().__init__(process, expansions)
        (n, r), (self.expansion,) = mu.shape, expansions
        self.p, self.each, self.volume = mu.clip(TINY), np.empty((r, n, n)), 0.0
        for root, out in zip(np.sqrt(self.p.T), self.each, strict=True):
            scale = np.outer(root, root)
            matrix = scale * self.expansion.gram
            matrix.flat[:: n + 1] += 1
            factor = Cholesky(matrix)
            np.multiply(factor.inverse(), scale, out=out)
            self.volume += factor.log_det / 2
        self.factor = Cholesky(self.each.sum(axis=0))
        self.volume += self.factor.log_det / 2

    def solve(self, residual: Floats, image: Floats) -> Floats:
        # What sums to 0 over the classes is `W z`, whose answer is `Q z`; the rest is unchanged.
        # `residual - Q image` is the same, but cancels to nothing under a large prior.
        shared = residual.mean(axis=1, keepdims=True)
        apart = (self.each @ ((residual - shared) / self.p).T[..., None])[..., 0]
        return shared + (apart - self.each @ self.factor.solve(apart.sum(axis=0))).T

    def spread(self) -> Floats:
        # W S W = W - Q fixes the covariance S up to a shift of all classes, which no softmax feels.
        p, coupled = self.p, self._coupled.transpose(1, 0, 2)
        own = (p - np.einsum("cnn->nc", self.each))[:, None] * np.eye(p.shape[1])
        return (own + coupled @ coupled.mT) / p[:, None] / p[..., None] - 1

    def explained(self, X: Floats) -> Floats:
        cross = self.expansion.kernel(X, self.expansion.X)
        apart = cross @ self.each
        whitened = self.factor.whiten(apart.reshape(-1, cross.shape[1]).T).T
        coupled = whitened.reshape(apart.shape).transpose(1, 0, 2)
        return np.vecdot(apart, cross).T[:, None] * np.eye(len(apart)) - coupled @ coupled.mT

    @cached_property
    def _coupled(self) -> Floats:
        """Each `E_c L'^-1`, where `M` is `L L'`."""
        columns = self.each.reshape(-1, len(self.p)).T
        return self.factor.whiten(columns).T.reshape(self.each.shape)

    def _trace(self, expansion: ExactExpansion, group: slice) -> Floats:
        total = self.each.sum(axis=0)
        for coupled, rows in product(self._coupled, spans(len(total), PANEL_WIDTH)):
            total[rows, : rows.stop] -= coupled[rows] @ coupled[: rows.stop].T
        return total


class Basis:
    """The r functions as `F weights`, with m features each and a standard normal prior."""

    def __init__(self, process: Process, expansions: list[InducingExpansion]) -> None:
        self.process, self.expansions = process, expansions
        self.owners = np.repeat(range(len(expansions)), process.counts)

    def features(self, X: Floats) -> list[Floats]:
        """The (n, m) features of each function."""
        distinct = [e.features(X) for e in self.expansions]
        return [distinct[owner] for owner in self.owners]

    def project(self, values: Floats) -> Floats:
        """`F'`, from (n, r, ...) to (r, m, ...)."""
        parts = [
            e.project(values[:, group].reshape(len(values), -1))
            for e, group in zip(self.expansions, self.process.groups, strict=True)
        ]
        return np.hstack(parts).reshape(-1, *values.shape[1:]).swapaxes(0, 1)

    def lift(self, weights: Floats) -> Floats:
        """`F`, from (r, m, ...) to (n, r, ...)."""
        parts = [
            e.lift(weights[group].swapaxes(0, 1).reshape(weights.shape[1], -1))
            for e, group in zip(self.expansions, self.process.groups, strict=True)
        ]
        return np.hstack(parts).reshape(-1, len(weights), *weights.shape[2:])


class InducingCurvature(Basis, Curvature):
    """One factor of `I + F' W F`, the precision of the r m weights on the features.

    `volume` also charges for the prior variance that the features miss, as Titsias's bound does.
    """

    def __init__(
        self, process: Process, expansions: list[InducingExpansion], hessian: Floats
    ) -> None:
        super().__init__(process, expansions)
        self.hessian = hessian
        X, r, m = expansions[0].X, len(self.owners), len(expansions[0].points)
        check_inducing(m, r)
        matrix, self.missed = np.zeros((r, m, r, m)), process.variances(X)
        for rows in self._blocks():
            features = self.features(X[rows])
            self.missed[rows] -= np.transpose([np.vecdot(f, f) for f in features])
            for b, a in combinations_with_replacement(range(r), 2):
                weights = hessian[rows, a, b, None]
                if self.owners[a] == self.owners[b] and weights.min() * weights.max() >= 0:
                    scaled = features[a] * np.sqrt(abs(weights))  # half the work, by symmetry
                    matrix[a, :, b] += np.sign(weights.sum()) * inner_products(scaled)
                else:
                    matrix[a, :, b] += (features[a] * weights).T @ features[b]
        matrix.flat[:: r * m + 1] += 1
        self.factor = Cholesky(matrix.reshape(r * m, r * m))
        self.volume = (self.factor.log_det + np.einsum("naa,na->", hessian, self.missed)) / 2

    def solve(self, residual: Floats, image: Floats) -> Floats:
        pull = self.project(residual)
        moved = self.lift(self.factor.solve(pull.ravel()).reshape(pull.shape))
        return residual - np.einsum("nab,nb->na", self.hessian, moved)

    def spread(self) -> Floats:
        X = self.expansions[0].X
        found = np.concatenate([self._covariances(self.features(X[b])) for b in self._blocks()])
        return found + self.missed[:, None] * np.eye(len(self.owners))

    def explained(self, X: Floats) -> Floats:
        features = self.features(X)
        prior = np.transpose([np.vecdot(f, f) for f in features])
        return prior[:, None] * np.eye(len(features)) - self._covariances(features)

    def slopes(self, alpha: Floats, shift: Floats, in_points: bool) -> list[Floats]:
        left = np.stack([alpha + shift, alpha], axis=2)
        right = self.project(np.stack([alpha, shift], axis=2))
        return [self._slope(k, left, right, in_points) for k in range(len(self.expansions))]

    def _slope(self, k: int, left: Floats, right: Floats, in_points: bool) -> Floats:
        expansion, own = self.expansions[k], np.flatnonzero(self.owners == k)
        diagonal = self.hessian[:, own, own].sum(axis=1)

        def crossed(rows: slice) -> Floats:
            features = self.features(expansion.X[rows])
            slope = diagonal[rows, None] * features[own[0]]
            for a in own:
                slope += left[rows, a] @ right[a].T
                for b, other in enumerate(features):
                    slope -= self.hessian[rows, a, b, None] * other @ self._inverse[b, :, a]
            return slope @ expansion.whitener.T

        # F' times that slope needs no pass over the rows, as F' W F is the precision less I.
        m = len(expansion.points)
        inner = np.einsum("amk,alk->ml", self.project(left)[own], right[own])
        inner += sum(self._inverse[a, :, a] - np.eye(m) for a in own)
        for rows in self._blocks():
            scaled = expansion.features(expansion.X[rows])
            scaled *= np.sqrt(diagonal[rows, None].clip(0))
            inner += inner_products(scaled)
        return expansion.adjoint(crossed, inner, -diagonal / 2, in_points)

    @cached_property
    def _inverse(self) -> Floats:
        r, m = len(self.owners), len(self.expansions[0].points)
        return self.factor.inverse().reshape(r, m, r, m)

    def _covariances(self, features: list[Floats]) -> Floats:
        r = len(features)
        found = np.empty((len(features[0]), r, r))
        for b, a in combinations_with_replacement(range(r), 2):
            pair = np.vecdot(features[a] @ self._inverse[a, :, b], features[b])
            found[:, a, b] = found[:, b, a] = pair
        return found

    def _blocks(self) -> list[slice]:
        return spans(len(self.hessian), 2048)
