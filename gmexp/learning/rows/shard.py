"""One shard of mixed rows, and the sums that a fit asks of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmexp._base.checks import first_true
from gmexp._base.errors import DataError, ModelError
from gmexp._base.threads import merged, serial_blas, share
from gmexp._base.types import Floats, Label
from gmexp.data.frames import Frame
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.points import Points, stacked
from gmexp.inference.rows.batch import Batch
from gmexp.inference.rows.checks import needed_nodes, read_rows
from gmexp.inference.rows.queries import batches_of
from gmexp.inference.time.batch import ChainBatch
from gmexp.inference.time.blankets import Blankets
from gmexp.potentials.form import Form
from gmexp.potentials.row_blocks import Shape

from .piece import Aims, At, Piece, Scoring

PILOT = 2**12  # rows that estimate the curvature
RUN = 2**7  # how many of them follow each other, on an undirected chain


def read_shard(frame: Frame, form: Form) -> MixedRows:
    """A frame's rows, without those that have no weight."""
    rows = read_rows(frame, form)
    return (
        rows
        if rows.weights is None or rows.weights.all()
        else rows.select(np.flatnonzero(rows.weights))
    )


def summarise(rows: MixedRows, form: Form) -> tuple[float, int, Floats, Floats]:
    """The rows' weight and number; and how many observe, and how many hide, each variable."""
    observed, hidden = np.full(len(rows.codes), len(rows)), np.zeros(len(rows.codes), int)
    if (missing := rows.codes < 0).any():
        observed -= np.count_nonzero(missing, axis=1)
        hidden += np.count_nonzero(needed_nodes(form, rows) & missing, axis=1)
    return (
        len(rows) if rows.weights is None else float(rows.weights.sum()),
        len(rows),
        observed,
        hidden,
    )


def statistics_of(rows: MixedRows, form: Form, variable: int) -> tuple[Floats]:
    """The sum of a real variable's statistics."""
    values = rows.columns[form.names[variable]][rows.codes[variable] >= 0]
    found = form.likelihoods[variable].statistics(values) if len(values) else 0
    return (np.zeros(form.sizes[variable]) + np.sum(found, axis=0),)


@dataclass
class RowShard:
    """Rows in pieces, and a small `pilot`, completed at random, for the curvature."""

    pieces: Sequence[Piece]
    pilot: Piece | None
    scoring: Scoring

    @classmethod
    def of(cls, rows: MixedRows, form: Form, scoring: Scoring, curved: bool) -> "RowShard":
        """Only a fit that descends needs it to be `curved`."""
        if scoring.pseudo and (at := first_true(rows.codes[form.field_variables] < 0)):
            name = form.names[form.field_variables[at[0]]]
            raise DataError(
                f"pseudolikelihood needs complete rows, and {name!r} is missing "
                f"({rows.place(at[1])})"
            )

        def piece(part: MixedRows) -> Piece:
            if part.time is not None and scoring.along:
                batch = ChainBatch(form, part, skipped=scoring.skipped)
                if batch.state is not None:
                    batch.state.weights = (
                        np.ones(len(part)) if part.weights is None else part.weights
                    )
                return Piece(batch)
            merge = scoring.method == "exact"
            return Piece(Batch(form, part, False, scoring.pseudo, merge, scoring.skipped))

        pieces = share(piece, batches_of(form, rows), scoring.options.get("n_jobs"))
        if not (curved and pieces):
            return cls(pieces, None, scoring)
        if len(pieces) == 1 and len(rows) <= PILOT and not (pieces[0].has_gaps or form.field):
            return cls(pieces, pieces[0], scoring)
        linear = {*scoring.skipped, *form.gaussian}
        if form.lags and form.field and not form.is_normal_field and rows.time is not None:
            return cls(pieces, Piece(Blankets(form, _pilot_rows(form, rows, RUN), linear)), scoring)
        pilot = Batch(form, _pilot_rows(form, rows), False, True, True, linear)
        return cls(pieces, Piece(pilot), scoring)

    def needs(self) -> tuple[dict[Label, Shape], dict[int, Points]]:
        """The shape of each feature function's weights, and the inputs of each kernel block."""
        shapes: dict[Label, Shape] = {}
        parts: dict[int, list[Points]] = {}
        for piece in self.pieces:
            for number, shape in piece.shapes.items():
                name = piece.batch.form.blocks[number].name
                if shapes.setdefault(name, shape) != shape:
                    raise ModelError(
                        f"{name!r} ties weights of two shapes, {shapes[name]} and {shape}"
                    )
            for number, points in piece.points.items():
                parts.setdefault(number, []).append(points)
        blocks = self.pieces[0].batch.form.expansions if parts else {}
        return shapes, {k: blocks[k].sample(stacked(each)) for k, each in parts.items()}

    def attached(self, firsts: Mapping[int, int], potentials: Mapping[int, Any]) -> "RowShard":
        pieces = [piece.attached(firsts, potentials) for piece in self.pieces]
        if self.pilot is None or self.pilot is self.pieces[0]:
            return replace(self, pieces=pieces, pilot=self.pilot and pieces[0])
        return replace(self, pieces=pieces, pilot=self.pilot.attached(firsts, potentials))

    def loss(self, at: At, aims: Aims | None) -> tuple[float, Floats, int]:
        """The pieces' total `loss`, or with `aims`, their `distance`."""
        if aims and self.pilot and self.pilot.batch.form.is_normal_field:
            return self.pilot.distance(at, aims)  # only it has each node's own natural parameters
        found = self._total(Piece.distance, at, aims) if aims else self._total(Piece.loss, at)
        return found or (0.0, np.zeros(len(at.vector)), 0)

    def expected(self, at: At) -> tuple[Any, ...]:
        return self._total(Piece.expected, at)

    def drifting(self, before: Floats, after: Floats) -> set[int]:
        return set().union(*(piece.drifting(before, after) for piece in self.pieces))

    def refuse(self, at: At) -> None:
        for piece in self.pieces:
            piece.refuse(at, self.scoring)

    def _total(self, task: Callable[..., Any], at: At, *aims: Any) -> Any:
        scoring, n_jobs = self.scoring, self.scoring.options.get("n_jobs")
        if len(self.pieces) > 1:
            scoring = scoring._replace(options={**scoring.options, "n_jobs": 1})

        def one(piece: Piece) -> Any:
            with np.errstate(all="ignore"):  # a trial step may overflow
                return task(piece, at, *aims or [scoring])

        with serial_blas():
            return merged(one, self.pieces, n_jobs)


def sample_of(rows: MixedRows, most: int, run: int = 1) -> MixedRows:
    """A copy of so many of the rows, drawn `run` in a row at a time; or of them all."""
    if len(rows) <= most:
        return rows.select(np.arange(len(rows)))
    run = min(run, most)
    firsts = np.random.default_rng(0).choice(len(rows) // run, most // run, replace=False)
    return rows.select((np.sort(firsts)[:, None] * run + np.arange(run)).ravel())


def opening(rows: MixedRows, most: int) -> MixedRows:
    """`sample_of`, or of sequences the first rows, which still follow each other."""
    return sample_of(rows, most) if rows.time is None else rows.select(slice(most)).copy()


def _pilot_rows(form: Form, rows: MixedRows, run: int = 1) -> MixedRows:
    rng, n = np.random.default_rng(0), len(rows)
    pilot = sample_of(rows, max(1, min(PILOT, 64 * PILOT // len(form.names))), run)
    hidden = needed_nodes(form, pilot) & (pilot.codes < 0)
    hidden[list(form.lags)] = pilot.codes[list(form.lags)] < 0
    hidden[list(form.likelihoods.keys() - form.gaussian)] = False
    pilot.codes[hidden] = rng.integers(np.array(form.sizes)[hidden.nonzero()[0]])
    for variable in form.gaussian:  # which are left out, and which no other factor reads
        pilot.codes[variable, hidden[variable]] = 0
    for variable in form.field_variables * form.is_normal_field:
        column, seen = pilot.columns[form.names[variable]], pilot.codes[variable] >= 0
        column[~seen] = rng.choice(column[seen] if seen.any() else [-1.0, 1.0], (~seen).sum())
        pilot.codes[variable] = 0
    weights = np.ones(len(pilot)) if pilot.weights is None else pilot.weights
    total = n if rows.weights is None else rows.weights.sum()
    return replace(pilot, weights=weights * total / weights.sum())
