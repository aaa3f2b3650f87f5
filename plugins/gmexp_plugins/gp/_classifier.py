"""Classification by one softmax over all the classes."""

import copy
from collections.abc import Mapping
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from gmexp import DataError
from gmexp.kernels import Kernel
from gmexp.likelihoods import Categorical
from gmexp.plugin import Labels
from gmexp.plugin.latent import check_size, label_gram

from ._gp import GP, Declared, factor
from ._inputs import Floats, read_labels, read_weights
from ._matching import by_row
from ._options import stores_added_options
from ._starts import starting_kernels

VARIANCE = 10.0  # of the default kernel, which leaves room for confident odds
RESTRAINT = 0.5  # labels say little, and a free lengthscale for each column overfits them


class GPClassifier(ClassifierMixin, GP):
    """Each class has a function, and their softmax gives the probabilities.

    The functions are independent, unless `label_kernel` gives their covariance: as a matrix in the
    order of `classes_`, a DataFrame by label, a kernel on numeric labels, or a function of two
    labels. `predictive="laplace"` averages over the Laplace posterior, which is less confident.
    """

    @stores_added_options
    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        label_kernel: Any = None,
        predictive: str = "mode",
        optimize: bool = True,
        n_inducing: Any = None,
        random_state: Any = None,
        bounds: Mapping[str, Any] | None = None,
        priors: Mapping[str, Any] | None = None,
        n_restarts_optimizer: int = 0,
        tol: float | None = None,
        max_iter: int = 500,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel, self.label_kernel, self.predictive = kernel, label_kernel, predictive
        self.optimize, self.n_inducing, self.random_state = optimize, n_inducing, random_state

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add rows, and keep the hyperparameters. The first call is `fit`, with every class."""
        grown = copy.copy(self)._add(X, y)
        known = Labels(grown.classes_, "y").codes
        if absent := [
            label for label in ([] if classes is None else classes) if label not in known
        ]:
            raise DataError(f"the first rows have no {absent[0]!r}; they need one of each class")
        self.__dict__ = grown.__dict__
        return self

    def predict_proba(self, X: Any) -> Floats:
        """The (n, classes) probabilities, in the order of `classes_`."""
        return self._ask(self._read(X), lambda predictive, _: predictive.expected_statistics())

    def predict(self, X: Any) -> Any:  # type: ignore[override]
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, weighted by `sample_weight`, whatever the labels' types."""
        predicted = self.predict_proba(X).argmax(axis=1)
        given = by_row(y, "y", X)
        y, known = read_labels(given, len(predicted)), Labels(self.classes_, "y").codes
        seen = Labels.discover(y, "y")
        truth = np.array([known.get(label, -1) for label in seen.values])[_encode(seen, y)]
        return float(
            accuracy_score(truth, predicted, sample_weight=read_weights(sample_weight, X, given))
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write a `.gmexp` file. A frame or function as `label_kernel` goes as its matrix."""
        plain, given = copy.copy(self), self.label_kernel
        if isinstance(given, pd.DataFrame) or (callable(given) and not isinstance(given, Kernel)):
            plain.label_kernel = self._process.loadings @ self._process.loadings.T
        GP.save(plain, path)

    def _declare(self, X: Floats, y: Any, offset: Floats) -> Declared:
        y = read_labels(y, len(X))
        # scikit-learn's metrics take the columns to be the sorted labels that occur.
        categorical = isinstance(getattr(y, "dtype", None), pd.CategoricalDtype)
        labels = Labels.discover(np.asarray(y, object) if categorical else y, "y")
        for label in labels.values:
            if isinstance(label, float) and not label.is_integer():
                raise DataError(f"Unknown label type: y is continuous, as it holds {label}")
        check_size(len(X), len(labels))
        text = all(type(label) is str for label in labels.values)
        self.classes_ = labels.array.astype(str) if text else labels.array
        codes, count = self._targets(y, len(X)), len(labels)
        if not np.ptp(codes):
            only = labels.values[int(codes[0])]
            raise DataError(f"y has one class, {only!r}; a classifier needs two or more")
        mixing = None if self.label_kernel is None else label_gram(self.label_kernel, labels)
        functions = [self._function(k, mixing) for k in starting_kernels(self.kernel, X, VARIANCE)]
        starts = [factor(Categorical(count), np.zeros(count), f) for f in functions]
        return Declared(codes, starts, restraint=RESTRAINT if self.kernel is None else 0)

    def _match_y(self, y: Any, fitting: bool = False) -> Any:
        return y  # a date is a label here

    def _targets(self, y: Any, n_rows: int) -> Floats:
        return _encode(Labels(self.classes_, "y"), read_labels(y, n_rows)).astype(np.float64)


def _encode(labels: Labels, y: Any) -> Any:
    codes = labels.encode(y)
    if codes.min() < 0:
        raise DataError(f"y contains NaN or None (row {codes.argmin()}); drop that row")
    return codes
