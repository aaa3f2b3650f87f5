"""What a kernel derives from its Gram matrix, and the algebra of kernels."""

from collections.abc import Sequence
from dataclasses import field
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse

from gmexp._base import registry
from gmexp._base.checks import check_count, check_positive, generator
from gmexp._base.errors import DataError, ModelError, listing
from gmexp._base.matrices import square_root, stack_blocks
from gmexp._base.memory import check_memory
from gmexp._base.parameters import Parameterized, drop_shortcuts
from gmexp._base.threads import spans
from gmexp._base.types import Floats, Seed
from gmexp.data.cells import as_finite, as_points
from gmexp.data.points import Points, as_dense, is_small_and_finite, read_points

STEP = 1e-5  # of a central difference, relative

Slopes = dict[str, Any]


class Kernel(Parameterized):
    """A covariance function. A subclass lists its parameters and writes `gram`.

    `hyperparameters` names the positive parameters that evidence may tune, and `per_column` those
    of them that may have one entry a column. `diagonal` and `gradient` only add speed.

    `reads` says what `gram` is given: "numbers", as arrays; "sparse", the same but for sparse
    input, which comes as two CSR arrays; or "objects", such as text, in arrays of dtype object.
    """

    group: ClassVar[str] = registry.KERNELS
    hyperparameters: ClassVar[tuple[str, ...]] = ()
    per_column: ClassVar[tuple[str, ...]] = ("lengthscale",)
    reads: ClassVar[str] = "numbers"
    __array_ufunc__ = None  # a NumPy number defers to `__rmul__`

    columns: Sequence[int] | None = field(default=None, kw_only=True)
    fixed: Sequence[str] = field(default=(), kw_only=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        drop_shortcuts(cls, Kernel, "gram", ("diagonal", "gradient", "diag_adjoint", "reads"))

    def gram(self, X: Floats, Z: Floats) -> Floats:
        """A new (n, m) array of k(x, z), from checked (n, d) and (m, d) points."""
        raise NotImplementedError(f"{type(self).__name__} must define gram(X, Z)")

    def diagonal(self, X: Floats) -> Floats:
        """k(x, x), as (n,)."""
        return np.concatenate([self.gram(X[b], X[b]).diagonal() for b in spans(X.shape[0], 64)])

    def gradient(self, X: Floats, Z: Floats, weights: Floats) -> Slopes:
        """Gradients of `sum(weights * gram(X, Z))`, in each hyperparameter's log and in "Z".

        Any that are left out come from central differences.
        """
        return {}

    def __call__(self, X: Any, Z: Any = None) -> Floats:
        """The (n, m) covariances between the rows of `X` and of `Z`, which is `X` by default."""
        X, Z = self._select(X, X if Z is None else Z)
        n, m = shape = X.shape[0], Z.shape[0]
        if not min(shape):
            return np.empty(shape)
        if n * m <= 2**19:
            return np.ascontiguousarray(self.gram(X, Z), np.float64)
        check_memory(n * m, f"a {n:,} by {m:,} Gram matrix", "use fewer points")
        return stack_blocks(lambda rows: self.gram(X[rows], Z), shape, m, 2**19)

    def diag(self, X: Any) -> Floats:
        """The prior variance at each row of `X`."""
        X, _ = self._select(X, X)
        return self.diagonal(X) if X.shape[0] else np.empty(0)

    def sample(self, X: Any, n: int = 1, seed: Seed = None) -> Floats:
        """`n` functions from the prior, as (n, len(X))."""
        check_count(n, "n")
        X = read_points(X, "X", self.reads == "objects")
        rows = X.shape[0]
        check_memory((2 * n + 5 * rows) * rows, f"{n:,} draws at {rows:,} rows", "ask for fewer")
        return generator(seed).standard_normal((n, rows)) @ square_root(self(X))

    @property
    def theta(self) -> Floats:
        """The logs of the hyperparameters that are not fixed, flat."""
        return _flat([np.log(getattr(self, name)) for name in self._free])

    def with_theta(self, theta: Floats) -> Self:
        """A copy with those hyperparameters."""
        changes, rest = {}, np.exp(theta)
        for name in self._free:
            old = getattr(self, name)
            new, rest = np.split(rest, [np.size(old)])
            changes[name] = new if np.ndim(old) else new.item()
        return self._replace(**changes)

    def adjoint(self, X: Any, Z: Any, weights: Any, in_z: bool = False) -> Floats:
        """The flat gradient of `sum(weights * kernel(X, Z))` in `theta`, and `Z` if `in_z`."""
        Z, weights = as_points(Z, "Z"), as_finite(weights, "weights")
        X, chosen = self._select(as_points(X), Z)
        if weights.shape != (len(X), len(Z)) or not weights.size:
            raise DataError(f"weights has shape {weights.shape}, for {len(X)} by {len(Z)} points")
        slopes = self._slopes(X, chosen, weights, in_z)
        if not in_z or self.columns is None:
            return slopes
        moves, count = np.zeros_like(Z), len(slopes) - chosen.size
        np.add.at(moves.T, list(self.columns), slopes[count:].reshape(chosen.shape).T)
        return _flat([slopes[:count], moves])

    def diag_adjoint(self, X: Floats, weights: Floats) -> Floats:
        """The gradient of `weights @ kernel.diag(X)` in `theta`."""
        blocks = spans(len(X), 128)
        return np.sum([self.adjoint(X[b], X[b], np.diag(weights[b])) for b in blocks], axis=0)

    def __add__(self, other: "Kernel | float") -> "Sum":
        return Sum(self, _as_kernel(other))

    def __radd__(self, other: float) -> "Kernel":
        return self if other == 0 else Sum(_as_kernel(other), self)  # `sum` starts from 0

    def __mul__(self, other: "Kernel | float") -> "Product":
        return Product(self, _as_kernel(other))

    def __rmul__(self, other: float) -> "Product":
        return Product(_as_kernel(other), self)

    def __post_init__(self) -> None:
        name = type(self).__name__
        for parameter in self.hyperparameters:
            check_positive(self, parameter, parameter in self.per_column)
        for parameter in self._fixed:
            if parameter not in self.hyperparameters:
                raise ModelError(
                    f"{name} cannot fix {parameter!r}; "
                    f"its hyperparameters are {listing(self.hyperparameters) or 'in its parts'}"
                )
        if self.columns is not None:
            columns = np.asarray(self.columns)
            if columns.dtype.kind not in "iu" or columns.ndim != 1 or not columns.size:
                raise ModelError(f"{name}'s columns are {self.columns!r}; give a list of positions")

    @property
    def _fixed(self) -> list[str]:
        return (
            []
            if isinstance(self.fixed, tuple) and not self.fixed
            else np.ravel(self.fixed).tolist()
        )

    @property
    def _free(self) -> list[str]:
        return [name for name in self.hyperparameters if name not in self._fixed]

    def _select(self, X: Any, Z: Any) -> tuple[Points, Points]:
        """The kernel's own columns of both, in the form that it `reads`."""
        name, objects = type(self).__name__, self.reads == "objects"
        # Beside a kernel of text, one of numbers is given text in columns that are not its own.
        mixed = self.columns is not None and getattr(X, "dtype", None) == np.dtype(object)
        plain = not objects and is_small_and_finite(X) and (Z is X or is_small_and_finite(Z))
        if not plain:
            X, Z = read_points(X, "X", objects or mixed), read_points(Z, "Z", objects or mixed)
        width = X.shape[1]
        if Z.shape[1] != width:
            raise DataError(f"X has {width} columns, and Z has {Z.shape[1]}")
        if self.columns is not None:
            if not -width <= min(self.columns) <= max(self.columns) < width:
                raise DataError(f"{name} takes columns {list(self.columns)}, and X has {width}")
            X, Z = X[:, list(self.columns)], Z[:, list(self.columns)]
        if not plain and (scipy.sparse.issparse(X) or scipy.sparse.issparse(Z)):
            X, Z = map(scipy.sparse.csr_array if self.reads == "sparse" else as_dense, (X, Z))
        elif self.columns is not None and not objects:
            X, Z = as_points(X), as_points(Z, "Z")
        for parameter in self.per_column:
            if (size := np.asarray(getattr(self, parameter, 1)).size) not in (1, X.shape[1]):
                raise DataError(f"{name} has {size} {parameter}s, for {X.shape[1]} columns of X")
        return X, Z

    def _slopes(self, X: Floats, Z: Floats, weights: Floats, in_z: bool) -> Floats:
        known, slopes = self.gradient(X, Z, weights), []
        for name in self._free:
            slope = known[name] if name in known else self._difference(name, X, Z, weights)
            slopes.append(slope if np.size(getattr(self, name)) > 1 else np.sum(slope))
        if in_z:
            slopes.append(known["Z"] if "Z" in known else self._difference_in_z(X, Z, weights))
        return _flat(slopes)

    def _difference(self, name: str, X: Floats, Z: Floats, weights: Floats) -> Floats:
        value = np.asarray(getattr(self, name), float)

        def gram(step: Floats) -> Floats:
            return self._replace(**{name: value * np.exp(step)}).gram(X, Z)

        steps = STEP * np.eye(value.size).reshape(-1, *value.shape)
        return np.array([np.vdot(weights, gram(s) - gram(-s)) for s in steps]) / (2 * STEP)

    def _difference_in_z(self, X: Floats, Z: Floats, weights: Floats) -> Floats:
        """A column of the Gram matrix depends on one point, so all points move at once."""
        spread = np.vstack([X, Z]).std(axis=0)
        steps = np.diag(STEP * np.where(spread > 0, spread, 1))
        rises = [(weights * (self.gram(X, Z + s) - self.gram(X, Z - s))).sum(axis=0) for s in steps]
        return np.transpose(rises) / (2 * steps.diagonal())


class Constant(Kernel):
    """k(x, z) = variance: an unknown level, or a scale for another kernel."""

    variance: float = 1.0
    hyperparameters = ("variance",)
    reads = "sparse"

    def gram(self, X: Floats, Z: Floats) -> Floats:
        return np.full((X.shape[0], Z.shape[0]), float(self.variance))

    def gradient(self, X: Floats, Z: Floats, weights: Floats) -> Slopes:
        return {"variance": self.variance * weights.sum(), "Z": np.zeros_like(Z)}

    def _select(self, X: Any, Z: Any) -> tuple[Points, Points]:
        is_text = getattr(X, "dtype", None) == np.dtype(object)  # whose values do not matter
        return (X, Z) if is_text and type(self) is Constant else super()._select(X, Z)


class _Pair(Kernel):
    k1: Kernel
    k2: Kernel
    combine: ClassVar[np.ufunc]

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in (self.k1, self.k2):
            if not isinstance(part, Kernel):
                raise ModelError(f"a {type(self).__name__} is of two kernels, and not of {part!r}")

    @property
    def reads(self) -> str:  # type: ignore[override]
        return "objects" if "objects" in (self.k1.reads, self.k2.reads) else "sparse"

    def gram(self, X: Floats, Z: Floats) -> Floats:
        return self.combine(self.k1(X, Z), self.k2(X, Z))

    def diagonal(self, X: Floats) -> Floats:
        return self.combine(self.k1.diag(X), self.k2.diag(X))

    @property
    def theta(self) -> Floats:
        return _flat([self.k1.theta, self.k2.theta])

    def with_theta(self, theta: Floats) -> Self:
        first, second = np.split(theta, [len(self.k1.theta)])
        return self._replace(k1=self.k1.with_theta(first), k2=self.k2.with_theta(second))

    def _slopes(self, X: Floats, Z: Floats, weights: Floats, in_z: bool) -> Floats:
        slopes, moves = [], np.zeros(Z.size * in_z)
        for part, other in ((self.k1, self.k2), (self.k2, self.k1)):
            felt = weights if self.combine is np.add else weights * other(X, Z)
            slope, move = np.split(part.adjoint(X, Z, felt, in_z), [len(part.theta)])
            slopes.append(slope)
            moves += move
        return _flat([*slopes, moves])


class Sum(_Pair):
    """k1(x, z) + k2(x, z), which `k1 + k2` makes."""

    combine = np.add

    def __repr__(self) -> str:
        return f"{self.k1!r} + {self.k2!r}" if self.columns is None else super().__repr__()


class Product(_Pair):
    """k1(x, z) * k2(x, z), which `k1 * k2` makes."""

    combine = np.multiply

    def __repr__(self) -> str:
        parts = [f"({k!r})" if isinstance(k, Sum) else repr(k) for k in (self.k1, self.k2)]
        return " * ".join(parts) if self.columns is None else super().__repr__()


def _as_kernel(other: Any) -> Any:
    return Constant(float(other)) if isinstance(other, Real) else other


def _flat(parts: list[Any]) -> Floats:
    return np.concatenate([np.empty(0), *parts], axis=None)
