"""Joint covariances of a posterior, and its gradients in the input, for every kind of posterior."""

import numpy as np

from gmexp._base.memory import check_memory
from gmexp._base.threads import spans
from gmexp._base.types import Floats
from gmexp.kernels import Kernel

from .process import Conditioned


def joint_covariance(posterior: Conditioned, X: Floats, directions: Floats) -> Floats:
    """Return the (n, n) posterior covariance of a natural parameter between the rows of `X`.

    posterior: from `condition`, `fit_process` or `fit_factor`.
    X: (n, d) floats.
    directions: (n, p). Row i's quantity is `directions[i] @ theta(X[i])`, so rows that are all
        one unit vector select that natural parameter.
    """
    process, n = posterior.process, len(X)
    shares = directions @ process.loadings
    floats = n * (3 * n + 4 * shares.shape[1] * len(posterior.points))
    check_memory(floats, f"a covariance matrix of {n:,} rows", "ask for fewer")
    cross = _cross(posterior, X, shares)
    found = -cross.reshape(-1, n).T @ posterior.explain(cross).reshape(-1, n)
    for kernel, group in zip(process.kernels, process.groups, strict=True):
        found += kernel(X) * (shares[:, group] @ shares[:, group].T)
    np.fill_diagonal(found, found.diagonal().clip(0))
    return (found + found.T) / 2


def input_gradients(posterior: Conditioned, X: Floats, directions: Floats) -> tuple[Floats, Floats]:
    """Return the (n, d) gradients in `X` of a natural parameter's posterior mode and variance.

    The arguments are those of `joint_covariance`. `directions` counts as constant in `X`.
    """
    process, points = posterior.process, posterior.points
    in_mode, in_variance = np.zeros((2, *X.shape))
    for rows in spans(len(X), 128):
        x, shares = X[rows], directions[rows] @ process.loadings
        explained = posterior.explain(_cross(posterior, x, shares))
        for kernel, group in zip(process.kernels, process.groups, strict=True):
            own = shares[:, group]
            in_mode[rows] += _in_z(kernel, points, x, posterior.coefficients[:, group] @ own.T)
            taken = np.einsum("man,na->mn", explained[:, group], own)
            prior = _in_z(kernel, x, x, np.diag(np.vecdot(own, own)))
            in_variance[rows] += 2 * (prior - _in_z(kernel, points, x, taken))
    return in_mode, in_variance


def _cross(posterior: Conditioned, X: Floats, shares: Floats) -> Floats:
    """The (m, r, n) prior covariances of the functions at the points with each row's mix."""
    process = posterior.process
    grams = np.stack([kernel(posterior.points, X) for kernel in process.kernels], axis=1)
    return grams.repeat(process.counts, axis=1) * shares.T


def _in_z(kernel: Kernel, X: Floats, Z: Floats, weights: Floats) -> Floats:
    return kernel.adjoint(X, Z, weights, in_z=True)[-Z.size :].reshape(Z.shape)
