"""The standard errors that `summary` prints, from what the last fit kept of its rows.

Tables and regressions have closed forms. Other weights have a covariance, which the delta method
carries to the printed units. An error is 0 for a fixed parameter, and NaN for one that the data
do not determine.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from warnings import catch_warnings, simplefilter

import numpy as np
from scipy.special import softmax

from gmexp._base.caching import cached_property
from gmexp._base.errors import TooLargeError, UnsupportedError
from gmexp._base.types import Floats, Label
from gmexp.learning.rows.information import Covariance, regression_errors
from gmexp.models.gaussian import GaussianModel
from gmexp.models.rowwise import RowModel

from .cpds import by_rows, centred

WITH_GAPS = "These errors count hidden nodes and missing values as seen, so they are too small."
SAMPLED = "The errors of weights with no closed form are estimated from a sample of the rows."


class StandardErrors:
    """Each method gives an array in the shape of what is printed, or None if there are none.

    `notes` gathers what must be said of those that were asked for.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.seen = model, vars(model).get("_seen", {})
        self.notes: dict[str, None] = {}

    def of_cpd(self, v: Label) -> Floats | None:
        model = self.model
        if isinstance(model, GaussianModel):
            return self._gaussian(v)
        if isinstance(model, RowModel):
            return self._by_rows(v)
        form = model._form
        clique = next(c for c, scope in enumerate(form.scopes) if scope[-1] == v)
        shape, (term, *others) = form.design.tables[form.design.ties[clique]]
        if term.values is None and not others and len(term.axes) == len(shape):
            return self.of_probabilities(term.name)
        return self._carried(lambda w: np.exp(form.cliques.table(form.theta(w), clique)))

    def of_probabilities(self, name: Label) -> Floats | None:
        """For a block that is a conditional table."""
        design = self._weights
        if (counts := self._counts.get(name)) is None or design.held[design.slots[name].span].any():
            return None
        shares = softmax(self._named[name], axis=-1)
        rows = np.reshape(counts, shares.shape).sum(axis=-1, keepdims=True)
        rows = np.where(rows > 1e-100, rows, np.nan)  # EM leaves a trace where no row informs
        return self._as_if_seen(np.sqrt(shares * (1 - shares) / rows))

    def of_block(self, name: Label) -> Floats | None:
        return self._carried(lambda weights: weights[self._weights.slots[name].span])

    def of_information_form(self) -> Floats | None:
        """For `h`, the precision's diagonal, and its edges."""
        form = self.model._form
        multiples = np.append(np.ones(form.pattern.n), form.pattern.multiples)
        return self._carried(lambda weights: form.forward(weights) / multiples)

    def _gaussian(self, v: Label) -> Floats | None:
        form, dag = self.model._form, self.model._dag
        if v not in form.names:
            return None
        if "moments" in self.seen:  # it was fitted as regressions, with some parameters fixed
            fitted = self._regressions
            errors = fitted.of_cpd(v)
            self.notes.update(fitted.notes)
            at = fitted.model.cpd(v).columns[1:-1].get_indexer(self.model.cpd(v).columns[1:-1])
            return None if errors is None else errors[:, [0, *(at + 1), -1]]
        node = form.names.index(v)
        arcs = slice(*dag.starts[node : node + 2])

        def own(weights: Floats) -> Floats:
            intercepts, variances, slopes = dag.regressions(form.forward(weights))
            return np.r_[intercepts[node], slopes[arcs], variances[node]]

        if "scatter" not in self.seen:
            return self._carried(own)
        (means, products), members = self.seen["scatter"], np.array([*dag.parents[arcs], node])
        products = products[form.pattern.find(members[:, None], members)]
        moments = np.array([self.model._rows]), means[members][None], products[None]
        cells = own(form.weights)[None]
        return self._as_if_seen(regression_errors(*moments, cells, np.zeros(cells.shape, bool)))

    def _by_rows(self, v: Label) -> Floats | None:
        model, form = self.model, self.model._compiled
        local = next((f for f in form.locals if form.names[f.variable] == v), None)
        if local is None or not local.blocks:
            return None
        name, weights = local.blocks[0], form.regressions
        if name in self.seen.get("moments", {}):
            cells, held = (weights.cells(x, name) for x in (weights.weights, weights.held))
            rows, means, products = self.seen["moments"][name]
            return self._as_if_seen(regression_errors(rows, means, products, cells, held))
        if name in self._counts:
            return self.of_probabilities(name)

        def printed(weights: Floats) -> Floats:
            return centred(model, v, by_rows(model, v, form.fitted(weights))).to_numpy()

        return (
            None if local.regression else self._carried(printed, form.design.mask_of(local.blocks))
        )

    def _carried(self, function: Callable[[Floats], Floats], used: Any = None) -> Floats | None:
        if (covariance := self._covariance) is None:
            return None
        if self.seen.get("information", {}).get("sampled"):
            self.notes[SAMPLED] = None
        return covariance.errors_of(function, self._weights.weights, used)

    def _as_if_seen(self, errors: Floats) -> Floats:
        if self.seen.get("gaps"):
            self.notes[WITH_GAPS] = None
        return errors

    @cached_property
    def _regressions(self) -> "StandardErrors":
        model = self.model._family.regressions().build(self.model.graph)
        model.set_state(self.model.get_state())
        return StandardErrors(model)

    @cached_property
    def _weights(self) -> Any:
        if isinstance(self.model, GaussianModel):
            return self.model._form
        return (
            self.model._compiled if isinstance(self.model, RowModel) else self.model._form
        ).design

    @cached_property
    def _named(self) -> dict[Label, Any]:
        return self._weights.named(self._weights.weights)

    @cached_property
    def _counts(self) -> dict[Label, Any]:
        counts = self.seen.get("counts", {})
        return counts if isinstance(counts, dict) else self._weights.named(counts)

    @cached_property
    def _covariance(self) -> Covariance | None:
        model = self.model
        if isinstance(model, RowModel):
            known = self.seen.get("information")
            return known and Covariance.of(known, self._weights)
        if "_rows" in vars(model) and not (self._weights.held.any() and model._family.real):
            with suppress(UnsupportedError, TooLargeError), catch_warnings(record=True) as doubts:
                simplefilter("always")
                matrix = model.weight_covariance().to_numpy()
                self.notes |= {f"Of the errors: {doubt.message}.": None for doubt in doubts}
                return Covariance(np.arange(len(matrix)), matrix, np.empty((len(matrix), 0)))
        return None
