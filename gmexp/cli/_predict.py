"""`gmexp predict`: a CSV file's rows, with a model's answers beside them."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from gmexp._base.errors import DataError, GmexpError, warn
from gmexp._base.types import Label
from gmexp.data.frames import Frame
from gmexp.formats.specification.columns import Columns
from gmexp.formats.tabular.cells import by_text
from gmexp.formats.tabular.csv_file import kinds_of
from gmexp.inference.rows.posterior import as_column
from gmexp.models.protocol import describe

from ._evidence import variable_named
from ._examples import Examples
from ._options import (
    MODEL_HELP,
    SEVERAL,
    check_output,
    count,
    declare_data,
    declare_method,
    in_file,
    method_options,
    open_data,
    open_model,
    plotting,
    require_fitted,
    write_rows,
)
from ._series import chain_options, open_series

Answers = dict[Label, Any]  # new columns


def declare(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=run)
    command.usage = "%(prog)s MODEL DATA [-q VAR ...] [-o FILE] [options]"
    add = command.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    query = "predict these from the rest of each row (default: fill in the empty cells)"
    add("-q", "--query", metavar="VAR", help=query, **SEVERAL)
    add(
        "--log-prob", action="store_true", help="add each row's, or its sequence's, log probability"
    )
    add("-o", "--output", metavar="FILE", help="a CSV file (default: print)")
    add("--plot", metavar="FILE", help="draw the first sequence, for a chain, an HMM or a CRF")
    entities = "for a chain CRF: write precision, recall and F1 by entity, and not the rows"
    add("--entities", action="store_true", help=entities)
    add = command.add_argument_group("for a chain").add_argument
    add("--filter", action="store_true", help="answer -q from the steps so far, and not from all")
    add("--forecast", metavar="N", type=count, default=0, help="add N steps to each sequence")
    declare_data(command)
    declare_method(command)


def run(arguments: argparse.Namespace) -> None:
    """Answer for each row of a CSV file."""
    model, _, columns = open_model(arguments)
    require_fitted(model, arguments.model)
    check_output(arguments.output, arguments.model, arguments.data)
    if arguments.entities and not hasattr(model, "score_entities"):
        raise GmexpError("--entities is for a CRF on chains, whose labels are tags such as B-PER")
    if not (is_chain := describe(model).takes == "series"):
        if arguments.filter or arguments.forecast:
            raise GmexpError('--filter and --forecast are for a chain, which has repeat = "step"')
        if arguments.plot and not describe(model).is_estimator:
            raise GmexpError(
                "--plot draws a sequence here; draw this model with 'gmexp show --plot'"
            )
        if describe(model).takes != "evidence" and method_options(arguments):
            raise GmexpError("--method and its options do not apply to this kind of model")
    try:
        if is_chain:
            rows, answers = _steps(model, columns, arguments)
        elif arguments.entities:
            rows, answers = _entity_scores(model, columns, arguments), {}
        elif describe(model).is_estimator:
            rows, answers = _label(model, columns, arguments)
        else:
            rows, answers = _answer(model, arguments)
    except DataError as error:
        raise in_file(error, arguments.data) from None
    write_rows(Frame(rows, ()).replacing(answers), arguments.output)


def _answer(model: Any, arguments: argparse.Namespace) -> tuple[pd.DataFrame, Answers]:
    kinds, options = kinds_of(model), method_options(arguments)
    rows = open_data(arguments, kinds).frame(kinds)
    about = describe(model)
    joint = about.takes == "evidence"
    variables = by_text(model.variables if joint else about.parts)
    queries = [variable_named(variables, text) for text in arguments.query]
    answers: Answers = {}
    if not joint:
        answers = _outputs(model, rows, queries or list(about.parts))
    elif not queries:
        answers = dict(model.impute(rows, **options)[model.variables].items())
        for row in rows.index[pd.DataFrame(dict(enumerate(answers.values()))).isna().any(axis=1)][
            :1
        ]:
            warn(f"{arguments.data}, row {row} is impossible, so it was not imputed", UserWarning)
    for variable in queries if joint else ():
        if variable in model.states:
            probabilities = model.predict_proba(rows, variable, **options).to_numpy()
            answers |= _classes(variable, model.states[variable], probabilities)
        else:
            answers |= _moments(variable, model.predict(rows, variable, **options))
    if arguments.log_prob:
        limit = {key: value for key, value in options.items() if key == "memory_limit"}
        answers["log_prob"] = model.log_prob(rows, **limit)
    return rows, answers


def _steps(
    model: Any, columns: Columns, arguments: argparse.Namespace
) -> tuple[pd.DataFrame, Answers]:
    """A chain's answers, in the file's order, with any forecasts after them."""
    queries = [variable_named(by_text(model.variables), text) for text in arguments.query]
    options = chain_options(arguments, "n_samples", "seed")
    if not queries and (arguments.filter or arguments.plot):
        raise GmexpError("--filter and --plot are of a variable; name it by -q")
    if arguments.forecast and model.inputs:
        raise GmexpError(
            "--forecast cannot know the covariates; add rows to the file that have only those"
        )
    plot = arguments.plot and plotting(arguments.plot)
    series = open_series(model, columns, arguments, fitting=False)
    parts, ask = (
        series.extended(arguments.forecast),
        model.filter if arguments.filter else model.smooth,
    )
    rows = pd.concat(parts if queries else map(model.impute, parts)).sort_index()
    answers: Answers = {}
    for v in queries:
        found = pd.concat([ask(part, v, **options) for part in parts]).sort_index()
        is_label = v in model.states
        answers |= (
            _classes(v, model.states[v], found.to_numpy()) if is_label else _moments(v, found)
        )
    if arguments.log_prob:
        logs = model.log_prob(series.rows, by=series.columns.sequence, **options)
        each = (pd.Series(log, part.index) for log, part in zip(logs, parts, strict=True))
        answers["log_prob"] = pd.concat(each).sort_index().to_numpy()
    if plot:
        first = series.parts[0].set_axis(series.times[0])
        style = {"steps": arguments.forecast, "smooth": not arguments.filter}
        plot.files.save(plot.series(model, first, queries[0], **style, **options), arguments.plot)
    return rows, answers


def _classes(name: Label, states: list[Label], probabilities: np.ndarray) -> Answers:
    """The likeliest state and each one's probability. An impossible row has neither."""
    labels = np.fromiter([*states, None], object, len(states) + 1)
    likeliest = np.where(np.isnan(probabilities[:, 0]), -1, probabilities.argmax(axis=1))
    each = zip(by_text(states), probabilities.T, strict=True)
    return {f"predicted {name}": labels[likeliest], **{f"P({name}={s})": p for s, p in each}}


def _moments(name: Label, moments: pd.DataFrame) -> Answers:
    means, variances = moments["mean"].to_numpy(), moments["variance"].to_numpy()
    return {f"predicted {name}": as_column(means), f"sd {name}": as_column(np.sqrt(variances))}


def _outputs(model: Any, rows: pd.DataFrame, nodes: list[Label]) -> Answers:
    predicted, columns = model.predict(rows), describe(model).columns
    # A parent that the file lacks is its own prediction.
    rows = Frame(rows, ()).replacing({v: c for v, c in predicted.items() if v not in rows})
    answers: Answers = {}
    for node in nodes:
        if isinstance(labels := columns[node], list):
            answers |= _classes(node, labels, model.ask(rows, node, "predict_proba"))
        else:
            lower, upper = model.ask(rows, node, "predict_interval")
            answers[f"predicted {node}"] = predicted[node]
            answers |= {f"{node} 2.5%": lower, f"{node} 97.5%": upper}
    return answers


def _entity_scores(model: Any, columns: Columns, arguments: argparse.Namespace) -> pd.DataFrame:
    if arguments.query or arguments.log_prob or arguments.plot:
        raise GmexpError("--entities writes only scores, so it takes no -q, --log-prob or --plot")
    examples = Examples(model, columns, arguments, fitting=False)
    if (labels := examples.labels()) is None:
        name = examples.columns.label or "label"
        raise DataError(f"--entities needs the true tags, and there is no column {name!r}")
    try:
        return model.score_entities(examples.X, labels).reset_index()
    except DataError as error:
        raise examples.located(error) from None


def _label(
    model: Any, columns: Columns, arguments: argparse.Namespace
) -> tuple[pd.DataFrame, Answers]:
    if arguments.query:
        raise GmexpError("-q does not apply to this kind of model, which predicts its labels")
    plot = arguments.plot and plotting(arguments.plot)
    examples = Examples(model, columns, arguments, fitting=False)
    X, classes, hidden = examples.X, model.classes_.tolist(), describe(model).generative
    name = examples.columns.label or ("state" if hidden else "label")
    try:
        marginals = model.predict_marginals(X)
        answers = _classes(name, classes, examples.by_row(marginals))
        answers[f"predicted {name}"] = examples.by_row(model.predict(X))  # the best path
        if arguments.log_prob:
            labels = None if hidden else examples.labels(classes)
            if labels is None and not hidden:
                raise DataError(f"--log-prob is of a CRF's labels, and there is no column {name!r}")
            each = zip(examples.groups, model.log_prob(X, labels), strict=True)
            answers["log_prob"] = examples.by_row([np.full(len(rows), p) for rows, p in each])
    except DataError as error:
        raise examples.located(error) from None
    if plot:
        shown = examples.columns.node or next(iter(examples.columns.text or ()), None)
        tokens = shown and examples.rows[shown].iloc[examples.groups[0]].fillna("").tolist()
        plot.files.save(plot.sequence(model, X[0], tokens=tokens), arguments.plot)
    return examples.rows, answers
