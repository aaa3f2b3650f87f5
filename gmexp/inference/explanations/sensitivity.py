"""The derivative of one posterior probability in every table entry.

The gradient of a log-partition in the log tables is `mu`. So that of `q = P(target | evidence)` is
`q (mu given both - mu given the evidence)`: two passes serve all the entries.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from gmexp._base.errors import TooLargeError
from gmexp._base.memory import check_rows
from gmexp._base.types import Floats
from gmexp.data.states.variables import Variables
from gmexp.inference.tables.auxiliary import LogTable, TooWideError, spread, summed_out
from gmexp.structure.cliques import CliqueTable

from .marginal import Query

# The log that stands for a probability of 0, where mu / probability would be 0 / 0. It changes no
# other derivative, unless one is over 1e240.
ALMOST_NEVER = -600.0


def sensitivity(query: Query, variables: Variables, target: int, state: int) -> pd.DataFrame:
    """See `Posterior.sensitivity`."""
    tables, likelihoods = _own_tables(query, variables)
    check_rows(sum(logs.size for _, logs in tables), 30, "a table of derivatives")
    slopes = _derivatives(query, tables, likelihoods, target, state)
    names, labels = variables.names, [each.values for each in variables.labels]
    entries = []
    for (*parents, v), _ in tables:
        for states in product(*(labels[u] for u in parents)):
            given = {names[u]: own for u, own in zip(parents, states, strict=True)}
            entries += [(names[v], own, given) for own in labels[v]]
    frame = pd.DataFrame(entries, columns=["variable", "state", "given"], dtype=object)
    values = _flat([logs for _, logs in tables])
    frame["value"], frame["derivative"] = np.exp(values) if query.directed else values, slopes
    return frame.iloc[(-abs(slopes)).argsort(kind="stable")].reset_index(drop=True)


def _own_tables(query: Query, variables: Variables) -> tuple[list[LogTable], list[LogTable]]:
    """The model's tables, with any auxiliaries summed into their nodes'; and the likelihoods."""
    engine, cliques, n = query.engine, query.engine.cliques, query.n
    tables = [
        (cliques.scope(c).tolist(), cliques.table(engine.theta, c)) for c in range(len(cliques))
    ]
    count = len(tables) - len(query.soft)
    if n == len(cliques.cards):
        return [table for table in tables[:count] if table[0]], tables[count:]
    nodes, own, full = dict[int, int](), defaultdict[int, list[int]](list), []
    for clique in reversed(range(count)):  # children first
        *parents, v = tables[clique][0]
        nodes.update({u: nodes.get(v, v) for u in parents if u >= n})
        own[nodes.get(v, v)].insert(0, clique)
    for v, chosen in sorted(own.items()):
        scope = [*dict.fromkeys(u for c in chosen for u in tables[c][0][:-1] if u < n), v]
        try:
            parts = summed_out(engine, n, None, chosen)
        except TooWideError:
            raise TooLargeError(
                f"sensitivity needs the full table of {variables.names[v]!r}, which is too large"
            ) from None
        full.append((scope, sum((spread(part, scope) for part in parts), np.zeros(()))))
    return full, tables[count:]


def _derivatives(
    query: Query, tables: list[LogTable], likelihoods: list[LogTable], target: int, state: int
) -> Floats:
    """In the log-potentials, or for a DAG in the probabilities: the tables end to end."""
    evidence, used = query.evidence[: query.n].copy(), tables
    if query.directed:
        used = [(scope, np.where(logs > -np.inf, logs, ALMOST_NEVER)) for scope, logs in tables]
    scopes, logs = [scope for scope, _ in used + likelihoods], [t for _, t in used + likelihoods]
    cliques = CliqueTable.from_scopes(query.engine.cliques.cards[: query.n], scopes)
    engine = replace(query.engine, theta=_flat(logs), cliques=cliques)
    kept, places = np.arange(query.n, dtype=np.int32), np.arange(cliques.size)
    if query.directed:  # a node with no observed or target descendant has derivatives of 0
        part = engine.relevance.for_mass(evidence >= 0, [target])
        kept, (own, places) = part.variables, part.compiled()
        engine = replace(engine, theta=engine.theta[places], cliques=own)
    mu, mu_both, changes = np.zeros(len(places)), np.zeros(len(places)), np.zeros(cliques.size)
    log_mass = engine.clamped(evidence[kept], mu)
    evidence[target] = state
    log_q = engine.clamped(evidence[kept], mu_both) - log_mass
    changes[places], slopes = mu_both - mu, []
    for clique, (_, table) in enumerate(tables):
        change = cliques.table(changes, clique)
        if not query.directed:
            slopes.append(np.exp(log_q) * change)
            continue
        with np.errstate(divide="ignore"):  # q over a probability, where either may be next to 0
            partial = np.sign(change) * np.exp(np.log(abs(change)) + log_q - logs[clique])
        slopes.append(_covarying(partial, np.exp(table)))
    return _flat(slopes) + 0.0


def _covarying(partial: Floats, table: Floats) -> Floats:
    """From partial derivatives to those in which the rest of a row keeps its proportions."""
    if (k := table.shape[-1]) == 1:
        return np.zeros(table.shape)
    rest, weighted = _sums_of_others(table), _sums_of_others(table * partial)
    equally = _sums_of_others(partial) / (k - 1)
    return partial - np.divide(weighted, rest, out=equally, where=rest > 0)


def _sums_of_others(rows: Floats) -> Floats:
    """Each row's sum without each entry. Subtracting from the whole sum would lose small ones."""
    sums = np.zeros(rows.shape)
    sums[..., 1:] += rows[..., :-1].cumsum(axis=-1)
    sums[..., :-1] += rows[..., :0:-1].cumsum(axis=-1)[..., ::-1]
    return sums


def _flat(tables: list[Floats]) -> Floats:
    return np.concatenate([np.zeros(0), *(table.ravel() for table in tables)])
