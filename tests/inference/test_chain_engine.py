"""The chain engine against enumeration, and against a plain log-domain recursion."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

import gmexp
from gmexp._core.chains import lanes
from gmexp._core.chains.batch import Batch
from gmexp._core.chains.decoding import viterbi
from gmexp.inference.chains.engine import Chains


def enumerate_paths(unary, tables):
    length, states = unary.shape
    paths = np.array(list(itertools.product(range(states), repeat=length)), int)
    scores = unary[np.arange(length), paths].sum(1)
    return paths, scores + tables[np.arange(length - 1), paths[:, :-1], paths[:, 1:]].sum(1)


def random_batch(seed):
    """Mild, wild or with holes; one table or many; some labels clamped."""
    rng = np.random.default_rng(seed)
    states = int(rng.choice([1, 2, 3, 4, 5, 9, 17]))
    lengths = rng.integers(0, 7 if states < 5 else 4, size=5)
    edges = np.maximum(lengths - 1, 0)
    shape = (states, states) if seed % 2 else (edges.sum(), states, states)
    unary = rng.normal(size=(lengths.sum(), states)) * rng.choice([1, 100, 1000])
    pairwise = rng.normal(size=shape) * rng.choice([1, 100, 1000])
    for scores in (unary, pairwise):
        scores[rng.random(scores.shape) < rng.choice([0, 0.3])] = -np.inf
    labels = np.where(rng.random(len(unary)) < 0.2, rng.integers(states, size=len(unary)), -1)
    chains = Chains(unary, pairwise, lengths, labels if seed % 3 else None)
    if seed % 3:
        free = (labels[:, None] < 0) | (labels[:, None] == np.arange(states))
        unary = np.where(free, unary, -np.inf)
    tables = np.broadcast_to(pairwise, (edges.sum(), states, states))
    rows = np.split(np.arange(len(unary)), np.cumsum(lengths)[:-1])
    return chains, unary, list(zip(rows, np.split(tables, np.cumsum(edges)[:-1]), strict=True))


@pytest.mark.parametrize("seed", range(120))
def test_every_query_matches_enumeration(seed):
    chains, unary, parts = random_batch(seed)
    found, (_, filtered) = chains.expectations(), chains.filter()
    (best, mode), (scores, ranked) = chains.mode(), chains.k_best(6)
    assert_allclose(chains.log_partition(), found.log_partition, rtol=1e-12, atol=1e-12)
    assert_array_equal(chains.expectations(pairwise=False).unary, found.unary)
    eye, pairs = np.eye(unary.shape[1]), []
    for b, (rows, tables) in enumerate(parts):
        paths, exact = enumerate_paths(unary[rows], tables)
        possible = exact.max() > -np.inf
        p = softmax(exact) if possible else np.zeros(len(exact))
        assert_allclose(found.log_partition[b], logsumexp(exact), rtol=1e-12, atol=1e-12)
        assert_allclose(found.unary[rows], np.tensordot(p, eye[paths], 1), atol=1e-10)
        pairs.append(np.einsum("p,pti,ptj->tij", p, eye[paths[:, :-1]], eye[paths[:, 1:]]))
        top = np.sort(np.append(exact, [-np.inf] * 6))[::-1][: scores.shape[1]]
        assert_allclose(scores[b], top, atol=1e-9)
        assert_allclose(best[b], top[0], atol=1e-9)
        lookup = dict(zip(map(tuple, paths.tolist()), exact, strict=True))
        listed = [tuple(path) for path in ranked[top > -np.inf][:, rows].tolist()]
        assert len(set(listed)) == len(listed)
        assert_allclose([lookup[path] for path in listed], top[top > -np.inf], atol=1e-9)
        assert tuple(mode[rows]) == (listed[0] if possible else (-1,) * len(rows))
        for t in range(len(rows) if possible else 0):
            paths, exact = enumerate_paths(unary[rows[: t + 1]], tables[:t])
            assert_allclose(filtered[rows[t]], softmax(exact) @ eye[paths[:, -1]], atol=1e-10)
    expected = np.concatenate(pairs)
    assert_allclose(found.pairwise, expected.sum(0) if seed % 2 else expected, atol=1e-10)
    each = [tables.sum(0) for tables in pairs] if seed % 2 else expected
    assert_allclose(chains.expectations(by_chain=True).pairwise, each, atol=1e-10)


@pytest.mark.parametrize("seed", range(8))
def test_samples_follow_the_posterior(seed):
    rng = np.random.default_rng(seed)
    unary, tables = rng.normal(size=(4, 3)), rng.normal(size=(3, 3, 3))
    tables[rng.random(tables.shape) < 0.2] = -np.inf
    chains = Chains(unary + 1000, tables)
    draws = chains.sample(40_000, seed)
    p = softmax(enumerate_paths(unary, tables)[1])
    seen = np.bincount(draws @ [27, 9, 3, 1], minlength=81) / len(draws)
    assert np.all(abs(seen - p) <= 5 * np.sqrt(p / len(draws)) + 1e-4 * (p > 0))
    assert_array_equal(draws, chains.sample(40_000, seed))


@pytest.mark.parametrize(("states", "shared"), [(3, False), (22, False), (22, True), (70, True)])
def test_chains_longer_than_a_tile(states, shared):
    rng, length = np.random.default_rng(states), 3000 if states < 70 else 1000
    unary = 3 * rng.normal(size=(length, states))
    pairwise = 3 * rng.normal(size=(states, states) if shared else (length - 1, states, states))
    pairwise[..., 0, 1] = -np.inf
    tables = np.broadcast_to(pairwise, (length - 1, states, states))
    alpha, beta = unary.copy(), np.zeros_like(unary)
    for t in range(1, length):
        alpha[t] += np.logaddexp.reduce(alpha[t - 1, :, None] + tables[t - 1], 0)
        beta[-t - 1] = np.logaddexp.reduce(tables[-t] + unary[-t] + beta[-t], 1)
    log_z = logsumexp(alpha[-1])
    pairs = np.exp(alpha[:-1, :, None] + tables + (unary + beta)[1:, None] - log_z)
    found = Chains(unary, pairwise).expectations()
    assert_allclose(found.log_partition, [log_z], rtol=1e-13)
    assert_allclose(found.unary, np.exp(alpha + beta - log_z), atol=1e-9)
    assert_allclose(found.pairwise, pairs.sum(0) if shared else pairs, atol=1e-8)


@pytest.mark.parametrize("states", [2, 3, 4, 6, 8])
def test_a_long_chain_of_few_states_equals_that_with_a_table_for_each_edge(states):
    rng, length = np.random.default_rng(states), 17_000
    unary, table = 5 * rng.normal(size=(length, states)), 3 * rng.normal(size=(states, states))
    for pairwise in table, table / 100:  # messages shrink under the first, and grow under the other
        found = Chains(unary, pairwise).expectations()
        wanted = Chains(unary, np.tile(pairwise, (length - 1, 1, 1))).expectations()
        assert_allclose(found.log_partition, wanted.log_partition, rtol=1e-12)
        assert_allclose(found.unary, wanted.unary, atol=1e-10)
        assert_allclose(found.pairwise, wanted.pairwise.sum(0), rtol=1e-9)


def test_a_state_that_underflows_and_then_wins():
    unary = np.array([[0, -800.0]] * 2 + [[-10, 0]] * 200)
    chains = Chains(unary, [[0, -np.inf], [-np.inf, 0]])
    assert_allclose(chains.log_partition(), [np.logaddexp(-1600, -2000)])
    assert_allclose(chains.expectations().pairwise, [[0, 0], [0, 201]], atol=1e-12)
    assert_allclose(chains.filter()[1][-1], [0, 1], atol=1e-12)
    assert chains.sample(3, 0).all()


def by_logs(unary, table):
    """One chain's log-partition, marginals and summed pairs."""
    alpha, beta = unary.copy(), np.zeros_like(unary)
    for t in range(1, len(unary)):
        alpha[t] += np.logaddexp.reduce(alpha[t - 1, :, None] + table, 0)
        beta[-t - 1] = np.logaddexp.reduce(table + unary[-t] + beta[-t], 1)
    log_z = np.logaddexp.reduce(alpha[-1]) if len(unary) else 0.0
    shift = log_z if log_z > -np.inf else 0
    pairs = np.exp(alpha[:-1, :, None] + table + (unary + beta)[1:, None] - shift)
    return log_z, np.exp(alpha + beta - shift), pairs.sum(0)


@pytest.mark.parametrize("seed", range(90))
def test_chains_side_by_side_and_in_pieces_match_a_recursion_on_logs(seed):
    rng = np.random.default_rng(seed)
    states = int(rng.choice([2, 2, 3, 3, 4, 4, 5, 8, 11, 22, 32]))
    lengths = rng.integers(0, rng.choice([3, 12, 40]), rng.choice([1, 9, 30]))
    lengths = rng.permutation([*lengths, rng.choice([70, 122, 963 if states < 5 else 200])])
    scores = rng.normal(size=(rng.choice([9, 3000]), states)) * rng.choice([1, 1, 30, 400])
    table = rng.normal(size=(states, states)) * rng.choice([1, 1, 30, 400])
    if seed % 5 == 0:
        table[np.tril_indices(states, -1)] = -np.inf
    scores[rng.random(scores.shape) < rng.choice([0, 0, 0.02])] = -np.inf
    rows = rng.integers(len(scores), size=lengths.sum())
    labels = np.where(rng.random(len(rows)) < 0.02, rng.integers(states, size=len(rows)), -1)
    unary, labels = scores[rows], None if seed % 3 else labels
    given = (scores, rows) if seed % 2 else (unary, None)
    chains = Chains(given[0], table, lengths, labels, rows=given[1])
    if labels is not None:
        unary[(labels[:, None] >= 0) & (labels[:, None] != np.arange(states))] = -np.inf
    log_z, marginals, pairs = zip(*(by_logs(x, table) for x in chains.split(unary)), strict=True)
    found = chains.expectations()
    assert_allclose([found.log_partition, chains.log_partition()], [log_z] * 2, 1e-12, 1e-11)
    assert_allclose(found.unary, np.vstack(marginals), rtol=1e-7, atol=1e-60)
    assert_allclose(found.pairwise, sum(pairs), rtol=1e-7, atol=1e-60)


@pytest.mark.parametrize(("states", "lengths"), [(3, [5000]), (9, range(10, 42))])
def test_ordinary_chains_with_a_forbidden_move_stay_in_lanes(states, lengths):
    rng, starts = np.random.default_rng(0), np.cumsum([0, *lengths])
    unary, table = rng.normal(size=(starts[-1], states)), 5 * np.eye(states)
    table[0, 1], found = -np.inf, np.full(len(lengths), np.nan)
    lanes.smooth(Batch(unary, table[None], starts, None, None), found, None, None)
    assert_allclose(found, [by_logs(x, table)[0] for x in np.split(unary, starts[1:-1])])


def test_a_million_steps():
    p = np.array([0.2, 0.3, 0.5])
    found = Chains(np.tile(np.log(p) + 1000, (10**6, 1)), np.zeros((3, 3))).expectations()
    assert_allclose(found.log_partition, [1e9], rtol=1e-12)
    assert abs(found.unary - p).max() < 1e-9


def test_threads_change_nothing():
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(60_000, 12)), rng.normal(size=(12, 12)), [20] * 3000
    one, many = Chains(*arguments, n_jobs=1), Chains(*arguments, n_jobs=3)
    for a, b in zip(one.expectations(), many.expectations(), strict=True):
        assert_array_equal(a, b)
    assert_array_equal(one.sample(2, 0), many.sample(2, 0))


def test_no_chains_at_all():
    found = Chains(np.zeros((0, 2)), np.zeros((2, 2)), []).expectations()
    assert found.log_partition.shape == (0,)
    assert_array_equal(found.pairwise, np.zeros((2, 2)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unary": [[0, 0], [0, np.nan], [0, 0]]}, r"unary\[1, 1\] is nan"),
        ({"pairwise": [[0, np.inf], [0, 0]]}, r"pairwise\[0, 1\] is inf"),
        ({"pairwise": np.zeros((3, 2, 2))}, r"must be \(2, 2\) or \(2, 2, 2\)"),
        ({"unary": np.zeros(3)}, "tokens, states"),
        ({"unary": "abc"}, "not an array of numbers"),
        ({"lengths": [1, 1]}, "sum to 2"),
        ({"lengths": [3, -1, 1]}, r"lengths\[1\] is -1"),
        ({"lengths": [1.5, 1.5]}, "integers"),
        ({"labels": [0, 2, 0]}, r"labels\[1\] is 2"),
        ({"labels": [0]}, "1 labels for 3 tokens"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(gmexp.GmexpError, match=message):
        Chains(**{"unary": np.zeros((3, 2)), "pairwise": np.zeros((2, 2))} | change)


def test_k_is_cut_to_what_exists_or_refused():
    assert Chains(np.zeros((3, 2)), np.zeros((2, 2))).k_best(10**30)[0].shape == (1, 8)
    with pytest.raises(gmexp.TooLargeError, match="GiB"):
        Chains(np.zeros((100, 2)), np.zeros((2, 2))).k_best(10**9)


def test_ctrl_c_stops_one_long_chain(ctrl_c):
    """Were it not heeded inside the loop, every token's label would have been written."""
    states, length = 600, 20_000
    arrays = np.zeros((length, states)), np.zeros((1, states, states)), np.array([0, length])
    batch, path = Batch(*arrays, None, None), np.full(length, -1, np.int32)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.02)
        viterbi(batch, np.empty(1), path)
    assert path.max() == -1


@pytest.mark.parametrize("seed", range(40))
def test_shared_rows_of_scores_stand_for_the_array_that_they_index(seed):
    plain = random_batch(seed)[0]
    rng = np.random.default_rng(seed)
    table = plain.unary[: 3 if seed % 4 else None]
    rows = rng.integers(len(table), size=len(plain.unary))
    rest = plain.pairwise, plain.lengths, plain.labels
    shared, whole = Chains(table, *rest, rows=rows), Chains(table[rows], *rest)
    for query in ("expectations", "filter", "mode"):
        for found, expected in zip(getattr(shared, query)(), getattr(whole, query)(), strict=True):
            assert_allclose(found, expected, rtol=1e-12, atol=1e-12)
    assert_array_equal(shared.k_best(3)[1], whole.k_best(3)[1])
    assert_array_equal(shared.sample(2, seed), whole.sample(2, seed))


def test_a_row_that_does_not_exist_is_refused():
    with pytest.raises(gmexp.DataError, match=r"rows\[1\] is 2"):
        Chains(np.zeros((2, 2)), np.zeros((2, 2)), rows=[0, 2, 1])


@pytest.mark.parametrize("states", [*range(1, 10), 15, 16, 17, 24, 25, 32, 33, 41])
def test_every_width_of_row_matches_plain_products(states):
    rng, eye = np.random.default_rng(states), np.eye(states)
    unary, pairwise = rng.normal(size=(3, states)), rng.normal(size=(states, states))
    first, second, third = unary
    scores = (first[:, None] + pairwise)[..., None] + second[:, None] + pairwise + third
    for label in -1, states - 1:
        p = softmax(scores if label < 0 else np.where(eye[label, :, None], scores, -np.inf))
        found = Chains(unary, pairwise, labels=[-1, label, -1]).expectations()
        assert_allclose(found.unary, [p.sum((1, 2)), p.sum((0, 2)), p.sum((0, 1))], atol=1e-13)
        assert_allclose(found.pairwise, p.sum(0) + p.sum(2), atol=1e-13)


@pytest.mark.parametrize(("states", "count"), [(2, 1), (2, 8), (7, 1), (17, 1)])
@pytest.mark.parametrize("shared", [True, False])
def test_a_state_that_underflows_at_both_ends_and_wins_between(states, count, shared):
    unary, stay = np.zeros((90, states)), np.where(np.eye(states), 0, -np.inf)
    unary[:20, 1:] = unary[-20:, 1:] = unary[20:-20, 0] = -40
    for repeats in 1, 10:  # long enough to be cut into pieces
        scores = np.tile(unary.repeat(repeats, axis=0) / repeats, (count, 1))
        tables = stay if shared else np.tile(stay, (len(scores) - count, 1, 1))
        chains = Chains(scores, tables, [90 * repeats] * count)
        assert_allclose(chains.log_partition(), logsumexp(unary.sum(0)), rtol=1e-12)
        assert_allclose(chains.expectations().unary - softmax(unary.sum(0)), 0, atol=1e-10)


@pytest.mark.parametrize("depth", [735, 740, 744])
def test_a_piece_whose_only_possible_state_is_subnormal(depth):
    unary = np.zeros((961, 2))
    unary[361:481, 0], unary[[0, -1], 1] = -depth / 120, -np.inf
    chains = Chains(unary, np.where(np.eye(2), 0, -np.inf))
    assert_allclose(chains.log_partition(), -depth, rtol=1e-12)
