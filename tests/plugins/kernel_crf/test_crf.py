"""The linear-chain CRF against enumeration, SciPy's optimiser and CRFsuite."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import gmexp
from crf_reference import agreeing, arrays, chain_labellings, hide, least_objective
from gmexp import DataError, ModelError
from gmexp.kernels import RBF
from gmexp_plugins.kernel_crf import ChainCRF
from places import SAVED

TAGS = [["B-N", "I-N", "O"], ["O", "B-N"], ["B-V", "I-V", "B-N", "I-N"]]
WORDS = [
    [{"w": word, "n": len(word) / 3} for word in line.split()]
    for line in ["the cat .", "oh dogs", "has seen the dog"]
]


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("fit_start", [False, True])
def test_the_fit_is_the_enumerated_optimum(partial, fit_start):
    X, y = arrays(1)
    y, eye = hide(y, 0) if partial else y, np.eye(3)

    def features(e, path):
        parts = X[e].T @ eye[path], eye[path[:-1]].T @ eye[path[1:]], fit_start * eye[path[0]]
        return np.concatenate(parts, axis=None)

    expected = least_objective(features, y, "abc", np.repeat([0.3, 0.7], [9, 12]))
    model = ChainCRF(c2=0.3, c2_transitions=0.7, fit_start=fit_start, tol=1e-11).fit(X, y)
    assert model.fit_report_.converged
    assert_allclose(model.objective_, expected, rtol=1e-9)


def test_queries_match_enumeration():
    X, y = arrays(2)
    model, given = ChainCRF(c2=0.1, fit_start=True).fit(X, y), hide(y, 1, 0.6)
    for x, labels in zip(X, given, strict=True):
        paths, logs = chain_labellings(model, x)
        kept, names = agreeing(paths, labels, "abc"), model.classes_[paths]
        assert model.predict_k_best([x], 5) == [names[np.argsort(-logs)[:5]].tolist()]
        assert model.predict([x]) == [names[logs.argmax()].tolist()]
        assert model.predict([x], [labels]) == [names[kept][logs[kept].argmax()].tolist()]
        assert_allclose(model.log_prob([x], [labels]), logsumexp(logs[kept]), atol=1e-12)
        for known, p in ((None, np.exp(logs)), ([labels], np.exp(logs) * kept)):
            expected = np.tensordot(p / p.sum(), np.eye(3)[paths], 1)
            assert_allclose(model.predict_marginals([x], known)[0], expected, atol=1e-12)


def messy_tokens(seed):
    rng = np.random.default_rng(seed)
    y = [rng.choice(list("pqrst"), rng.integers(1, 9)).tolist() for _ in range(40)]

    def token(label):
        hint = label if rng.random() < 0.6 else "é"
        nested = {"deep": {"er": hint}, "x": rng.random(), "on": bool(rng.integers(2))}
        rare = f"a long name, number {rng.integers(60)}"
        return {"w": rare, "in": nested, "in:deep": "er:é", "bag": [hint, "z", "z"], "b": 1}

    return [[token(label) for label in labels] for labels in y], y


@pytest.mark.parametrize(
    "options",
    [
        {"c2": 1.0},
        {"c1": 0.3, "c2": 0.1},
        {"c2": 0.5, "all_possible_states": True, "all_possible_transitions": True},
    ],
)
def test_named_features_make_crfsuites_model(options, tmp_path):
    pycrfsuite = pytest.importorskip("pycrfsuite")
    X, y = messy_tokens(0)
    theirs = {name.replace("all_", "feature."): value for name, value in options.items()}
    trainer = pycrfsuite.Trainer(verbose=False, params=theirs | {"delta": 1e-12, "epsilon": 1e-8})
    for tokens, labels in zip(X, y, strict=True):
        trainer.append(tokens, labels)
    trainer.train(str(tmp_path / "model"))
    tagger = pycrfsuite.Tagger()
    tagger.open(str(tmp_path / "model"))
    model = ChainCRF(tol=1e-12, **options).fit(X, y)
    assert_allclose(model.objective_, trainer.logparser.last_iteration["loss"], rtol=1e-7)
    for pair, weight in tagger.info().state_features.items():
        assert_allclose(model.state_features_[pair], weight, atol=1e-3)
    new = messy_tokens(1)[0]
    assert model.predict(new) == [tagger.tag(tokens) for tokens in new]


def test_every_form_of_features_gives_one_model():
    X, y = arrays(3, n=30, width=5, labels="abcd")
    X = [np.where(abs(x) > 0.5, x - 2, 0) for x in X]  # the values sum below zero
    options = {"all_possible_states": True, "all_possible_transitions": True, "tol": 1e-12}
    dense = ChainCRF(**options).fit(X, y)
    for form in (
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
        pd.DataFrame,
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: np.broadcast_to(x.repeat(2, axis=1)[:, ::2], x.shape),
        lambda x: [{str(j): v for j, v in enumerate(row) if v} for row in x],
    ):
        other = [form(x) for x in X]
        model = ChainCRF(**options).fit(other, y)
        assert_allclose(model.objective_, dense.objective_, rtol=1e-9)
        assert_allclose(model.log_prob(other, y), dense.log_prob(X, y), atol=1e-4)
    sparse = [scipy.sparse.csr_array(x) for x in X]
    assert dense.predict(sparse) == ChainCRF(**options).fit(sparse, y).predict(X)


def test_lists_of_strings_are_dicts_of_ones():
    lists = [[[f"w:{token['w']}", "bias"] for token in tokens] for tokens in WORDS]
    dicts = [[{"w": token["w"], "bias": np.True_} for token in tokens] for tokens in WORDS]
    weights = ChainCRF().fit(lists, TAGS).state_features_
    assert weights == ChainCRF().fit(dicts, TAGS).state_features_
    assert weights["w:cat", "I-N"] > 0
    assert weights["w:cat", "O"] == 0


def test_an_attribute_first_seen_at_prediction_is_ignored():
    model = ChainCRF().fit(WORDS, TAGS)
    noisy = [[token | {"new": "thing"} for token in tokens] for tokens in WORDS]
    assert_allclose(model.log_prob(noisy, TAGS), model.log_prob(WORDS, TAGS), rtol=0)
    assert len(model.predict([[{}, []]])[0]) == 2


def test_bio_constraints_renormalise_over_valid_labellings():
    free = ChainCRF(c2=5).fit(WORDS, TAGS)
    bound, x = copy.copy(free).set_params(allowed="bio"), [WORDS[0][1], WORDS[2][1], WORDS[0][1]]
    paths = [list(path) for path in itertools.product(free.classes_, repeat=3)]
    valid = np.array(
        [
            all(b[0] != "I" or a[1:] == b[1:] for a, b in itertools.pairwise(["O", *p]))
            for p in paths
        ]
    )
    logs = np.where(valid, free.log_prob([x] * len(paths), paths), -np.inf)
    assert_allclose(bound.log_prob([x] * len(paths), paths), logs - logsumexp(logs))
    assert len(free.predict_k_best([x], 1000)[0]) == len(paths) > valid.sum()
    assert bound.predict([x]) == [paths[logs.argmax()]]
    assert len(bound.predict_k_best([x], 1000)[0]) == valid.sum()
    with pytest.raises(gmexp.ImpossibleEvidenceError, match="sequence 1, token 2"):
        bound.predict([x, x], [None, [None, "O", "I-N"]])


@pytest.mark.parametrize("labels", [[2, 3, 1], [("a", 1), ("a", 0), "x"], [True, False, "?"]])
def test_labels_are_never_positions(labels, tmp_path):
    X, y = arrays(4)
    rename = dict(zip("abc", labels, strict=True))
    ChainCRF().fit(X, [[rename[v] for v in row] for row in y]).save(tmp_path / "m.gmexp")
    expected = [[rename[v] for v in row] for row in ChainCRF().fit(X, y).predict(X)]
    assert repr(gmexp.load(tmp_path / "m.gmexp").predict(X)) == repr(expected)


def test_nan_is_an_unknown_label():
    X, y = arrays(4, labels=[1, 2, 3])
    y = hide(y, 0)
    model = ChainCRF().fit(X, [np.array(row, float) for row in y])
    assert model.objective_ == ChainCRF().fit(X, y).objective_
    assert repr(model.classes_.tolist()) == "[1, 2, 3]"


@pytest.mark.parametrize("data", [arrays(5, n=40), messy_tokens(2)])
def test_a_warm_start_begins_at_the_last_fit_and_ends_as_a_cold_one(data):
    X, y = data
    model = ChainCRF(warm_start=True, fit_start=True, tol=1e-10).fit(X[:3], y[:3])
    first = model.objective_
    assert_allclose(model.fit(X[:3], y[:3]).fit_report_.history[0], first, rtol=1e-12)
    assert_allclose(model.fit(X, y).objective_, clone(model).fit(X, y).objective_, rtol=1e-8)


def test_units_of_features_only_rescale_the_fit():
    X, y = arrays(6, n=40)
    expected = ChainCRF(c2=0.5, c2_transitions=1).fit(X, y).objective_
    for unit in (1e-5, 1e5):
        model = ChainCRF(c2=0.5 * unit**2, c2_transitions=1).fit([x * unit for x in X], y)
        assert_allclose(model.objective_, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "value"), [({}, 1e-40), ({}, 5), ({}, 1e40), ({"c1": 0.3}, 1), ({"c2": 1e30}, 1)]
)
def test_steps_in_single_precision_reach_the_same_optimum(options, value, monkeypatch):
    X, y = messy_tokens(1)
    X = [[token | {"size": value * (1 + t)} for t, token in enumerate(x)] for x in X[:15]]
    double = ChainCRF(tol=1e-10, **options).fit(X, y[:15])
    monkeypatch.setattr("gmexp.learning.chains.field.MANY_WEIGHTS", 0)
    single = ChainCRF(tol=1e-10, **options).fit(X, y[:15])
    assert_allclose(single.objective_, double.objective_, rtol=1e-7)


def test_threads_change_nothing_and_shards_pickle(monkeypatch):
    from gmexp.learning.chains.field import Shard

    X, y = (part * 30 for part in messy_tokens(3))
    alone = ChainCRF(n_jobs=1, c2=100).fit(X, y)
    evaluate = Shard.evaluate
    monkeypatch.setattr(Shard, "evaluate", lambda s, w: evaluate(pickle.loads(pickle.dumps(s)), w))
    assert ChainCRF(n_jobs=3, c2=100).fit(X, y).state_features_ == alone.state_features_
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(alone.predict, [X] * 3)) == [alone.predict(X)] * 3


def test_empty_sequences_are_harmless_and_nothing_else_is_an_error():
    for X, y in (arrays(7), (WORDS, TAGS)):
        model = ChainCRF().fit([[], *X, []], [[], *y, []])
        assert_allclose(model.objective_, ChainCRF().fit(X, y).objective_, rtol=1e-12)
        assert model.predict([[], X[0]]) == [[], *model.predict(X[:1])]
        assert model.predict([]) == []
        assert model.predict_k_best([[]], 2) == [[[]]]
        assert model.predict_marginals([[]])[0].shape == (0, len(model.classes_))
        assert model.log_prob([[]], [[]]) == 0
    assert ChainCRF().fit([[{}, {}]], [["only", "only"]]).predict([[{"a": 1}]]) == [["only"]]
    with pytest.raises(DataError, match="nothing to fit"):
        ChainCRF().fit([[], []], [[], []])
    with pytest.raises(gmexp.NotFittedError):
        ChainCRF().predict(WORDS)


LOOP = {}
LOOP["again"] = LOOP
ROWS = np.ones((2, 2))


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([ROWS, ROWS], [[0, 1]], "2 sequences and y has 1"),
        ([ROWS, ROWS], [[0, 1], [0]], "sequence 1 has 2 tokens and 1 labels"),
        ([ROWS, ROWS], [0, 1], "y has 0 for sequence 0"),
        ([ROWS, ROWS], ["ab", "ba"], "y has 'ab' for sequence 0"),
        ([ROWS, ROWS], None, "y is None"),
        ([ROWS], [[None, None]], "no value"),
        ([ROWS, [[1, 1], [1, np.nan]]], ..., "sequence 1, token 1: .* column 1 is nan"),
        ([ROWS, scipy.sparse.csr_array([[0, 0], [np.inf, 0]])], ..., "sequence 1, token 1"),
        ([ROWS, np.ones((2, 3))], ..., "sequence 1, token 0 has 3 columns"),
        ([ROWS, [[1, 1], [1]]], ..., "sequence 1, token 1"),
        ([ROWS, [[1, 1], [1, "x"]]], ..., "sequence 1, token 1 has 'x'"),
        ([ROWS, ROWS * -1e200], ..., "sequence 1, token 0"),
        ([ROWS, ROWS * 1j], ..., "sequence 1, token 0"),
        ([ROWS, [{"a": 1}, {}]], ..., "sequence 1, token 0"),
        ([[{}, {}], [{}, {"a": np.nan}]], ..., "sequence 1, token 1: the feature 'a' is nan"),
        ([[{}, {}], [{}, {"a": None}]], ..., "sequence 1, token 1: the feature 'a' is None"),
        ([[{}, {}], [{"a": {"b": object()}}, {}]], ..., "sequence 1, token 0: the feature 'b'"),
        ([[{}, {}], [{"a": [1]}, {}]], ..., "sequence 1, token 0"),
        ([[{}, {}], [{3: 1}, {}]], ..., "sequence 1, token 0: a feature's name is 3"),
        ([[{}, {}], [{"a": 10**400}, {}]], ..., "sequence 1, token 0"),
        ([[{}, {}], [{"a": "\ud800"}, {}]], ..., "sequence 1, token 0"),
        ([[{}, {}], [LOOP, {}]], ..., "sequence 1, token 0: .* nested"),
        ([{"a": 1}, {"b": 1}], ..., "sequence 0 .* flat list"),
        ([["the", "cat"], ["a", "dog"]], ..., "sequence 0, token 0: it is 'the'"),
        (ROWS, ..., "sequence 0, token 0"),
        ("text", ..., "list of sequences"),
    ],
)
def test_bad_input_names_its_place_and_leaves_the_model(X, y, message):
    model = ChainCRF().fit(WORDS, TAGS)
    before = model.log_prob(WORDS, TAGS)
    with pytest.raises(DataError, match=message):
        model.fit(X, [[0, 1], [1, 0]] if y is ... else y)
    assert_allclose(model.log_prob(WORDS, TAGS), before, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"c1": -1},
        {"c2": np.nan},
        {"c2_transitions": "1"},
        {"kernel": "rfb"},
        {"c1": 1, "kernel": RBF()},
        {"n_inducing": 5},
        {"n_inducing": 0, "kernel": RBF()},
        {"allowed": "iob"},
        {"allowed": "bio"},
        {"label_kernel": -np.eye(3)},
        {"tol": -1},
        {"n_jobs": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(gmexp.GmexpError, match=next(iter(options))):
        ChainCRF(**options).fit(*arrays(0, labels=[0, 1, 2]))


def test_an_unknown_label_is_named():
    with pytest.raises(DataError, match=r"no state 'X' \(sequence 0, token 1\)"):
        ChainCRF().fit(WORDS, TAGS).log_prob(WORDS[:1], [["O", "X", "O"]])


def test_a_fit_cut_short_says_so():
    with pytest.warns(gmexp.ConvergenceWarning):
        report = ChainCRF(tol=0, max_iter=3).fit(WORDS, TAGS).fit_report_
    assert (report.n_iter, report.converged) == (3, False)


def test_scikit_learn_and_compile():
    X, y = arrays(8, n=30)
    model = gmexp.compile(gmexp.chain(), "kernel_crf", kernel=RBF(), c2=0.2)
    with pytest.warns(gmexp.ConvergenceWarning, match="lengthscale=0.001"):
        search = GridSearchCV(model, {"kernel__lengthscale": [1e-3, 2]}, cv=2).fit(X, y)
    assert search.best_params_ == {"kernel__lengthscale": 2}
    assert not hasattr(search.best_estimator_, "state_features_")
    tagger = pickle.loads(pickle.dumps(ChainCRF(c2=0.01).fit(WORDS, TAGS)))
    assert tagger.score(WORDS, [["B-N", "?", None], *TAGS[1:]]) == 7 / 8
    with pytest.raises(ModelError, match="method"):
        gmexp.compile(gmexp.chain(), "kernel_crf", method="bp")


def test_functions_are_saved_as_tables(tmp_path):
    options = {"allowed": lambda a, b: a != b, "label_kernel": lambda a, b: 1 + (a[0] == b[0])}
    model = ChainCRF(**options).fit(WORDS, TAGS)
    model.save(tmp_path / "m.gmexp.gz")
    loaded = gmexp.load(tmp_path / "m.gmexp.gz")
    assert callable(model.allowed)
    assert loaded.predict_k_best(WORDS, 999) == model.predict_k_best(WORDS, 999)
    assert loaded.fit(WORDS, TAGS).objective_ == model.objective_


def test_a_damaged_state_is_refused():
    model = ChainCRF().fit(WORDS, TAGS)
    state = model.get_state()
    weights = state["nodes"]["weights"].copy()
    weights.indices[0] = 99
    for change in (
        {"features": {"attributes": state["features"]["attributes"] + ["one more"]}},
        {"nodes": {"weights": weights}},
        {"classes": ["O"]},
        {"start": np.full(5, np.nan)},
    ):
        with pytest.raises(ValueError):
            model.set_state(state | change)


def test_a_version_1_file_still_answers():
    """It holds this fit, so its objective is the penalised loss of what it predicts."""
    model = gmexp.load(SAVED / "chain_crf.v1.gmexp")
    weights = np.array([*model.state_features_.values(), *model.transition_features_.values()])
    assert model.predict(WORDS) == TAGS
    loss = -model.set_params(allowed=None).log_prob(WORDS, TAGS).sum()
    assert_allclose(loss + 0.1 * weights @ weights, model.objective_, rtol=1e-12)


def test_an_older_subclass_may_set_its_own_kernel_attribute():
    class Own(ChainCRF):
        def fit(self, X, y=None):
            self.kernel_ = "own"
            return super().fit(X, y)

    model = Own().fit([[{"w": "a"}, {"w": "b"}]], [["A", "B"]])
    assert model.kernel_ == "own"
