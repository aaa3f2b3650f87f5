"""CRFs against CRFsuite, and HMMs against hmmlearn. Both sides count converting features."""

import logging
import tempfile
import warnings
from functools import partial
from time import perf_counter

import numpy as np
import pycrfsuite
import scipy.linalg
from hmmlearn import hmm
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import gmexp
from gmexp.formats import read_conll
from gmexp.kernels import RBF, Polynomial
from gmexp_plugins.hmm import HMM
from gmexp_plugins.kernel_crf import ChainCRF, entity_scores
from harness import DATA, duration, isolated, main, peak_memory, row, table, timed
from sequence_data import chunks, four_chunks, letters, relations

HANDWRITING = {"kernel": RBF(12.5**0.5), "c2": 0.01, "c2_transitions": 0.1}
STEPS = 250_000


def chunk_f1(y, predicted):
    return 100 * entity_scores(y, predicted).f1["overall"]


def crfsuite(X, y):
    trainer, tagger = pycrfsuite.Trainer(verbose=False, params={"c2": 1}), pycrfsuite.Tagger()
    for tokens, labels in zip(X, y, strict=True):
        trainer.append(tokens, labels)
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(f"{folder}/model")
        tagger.open(f"{folder}/model")
    return trainer.logparser.last_iteration["loss"], lambda X: [tagger.tag(x) for x in X]


def chunker(n_jobs):
    """CRFsuite's figures if `n_jobs` is 0, and otherwise ours, at default settings."""

    def ours(X, y):
        model = ChainCRF(n_jobs=n_jobs).fit(X, y)
        return model.objective_, model.predict

    train, (X, y) = chunks(DATA, "train"), chunks(DATA, "test")
    start = perf_counter()
    before, peak, (objective, tag) = peak_memory(lambda: (ours if n_jobs else crfsuite)(*train))
    training = perf_counter() - start
    tagging, predicted = timed(lambda: tag(X))
    return training, peak - before, objective, chunk_f1(y, predicted), sum(map(len, X)) / tagging


def chunking():
    columns = "Fit", "Speed-up", "Added memory", "Objective", "F1", "Tokens/s", "Speed-up"
    table("CoNLL-2000, c2 = 1", "", *columns)
    peer = isolated(chunker, 0)
    for n_jobs, name in enumerate(["CRFsuite", "gmexp, one thread", "gmexp, two threads"]):
        seconds, memory, objective, f1, rate = isolated(chunker, n_jobs) if n_jobs else peer
        fit = duration(seconds), f"{peer[0] / seconds:.1f}x", f"{memory / 1e6:.0f} MB"
        row(name, *fit, f"{objective:.3f}", f"{f1:.2f}", f"{rate:,.0f}", f"{rate / peer[4]:.1f}x")


def nine_labels():
    """The last two inputs had no part in tuning."""
    inputs = {
        "Rare chunks, mostly O": four_chunks(DATA, ["ADVP", "ADJP", "SBAR", "PRT"]),
        "Common chunks": four_chunks(DATA, ["NP", "VP", "PP", "ADVP"]),
        "ParTUT's relations": relations(DATA),
    }
    title = "2,000 sentences, 9 labels, 16 dict features a token, one thread: gmexp / CRFsuite"
    table(title, "Labels", "Fit", "Speed-up", "Objective")
    for name, (X, y) in inputs.items():
        theirs, (objective, _) = timed(partial(crfsuite, X, y), 2)
        ours, model = timed(partial(ChainCRF(n_jobs=1).fit, X, y), 2)
        times = f"{duration(ours)} / {duration(theirs)}", f"{theirs / ours:.1f}x"
        row(name, *times, f"{model.objective_:.3f} / {objective:.3f}")


def text_fit(kernel, count):
    train, test = chunks(DATA, "train", count), chunks(DATA, "test")
    start = perf_counter()
    before, peak, model = peak_memory(lambda: ChainCRF(kernel, n_jobs=1).fit(*train))
    seconds = perf_counter() - start
    return seconds, peak - before, model.objective_, model.score_entities(*test).f1["overall"]


def text_kernels():
    columns = "Kernel", "Sentences", "Fit", "Added memory", "Objective", "F1"
    table("Kernels on CoNLL-2000's features, one thread", *columns)
    for name, kernel, count in [
        ("none", None, 300),
        ("quadratic, by its Gram matrix", Polynomial() * 1, 300),  # a product has no shortcut
        ("quadratic", Polynomial(), 300),
        ("quadratic", Polynomial(), 1200),
    ]:
        seconds, memory, objective, f1 = isolated(text_fit, kernel, count)
        cost = duration(seconds), f"{memory / 1e6:.0f} MB"
        row(name, count, *cost, f"{objective:.3f}", f"{100 * f1:.2f}")


def hmm_pair(emission, states):
    """One model in each library, and a sequence from it."""
    rng = np.random.default_rng(states)
    start, moves = np.full(states, 1 / states), rng.dirichlet(np.ones(states), states)
    options = {"implementation": "scaling", "init_params": "", "n_iter": 1}
    if emission == "categorical":
        peer = hmm.CategoricalHMM(states, **options)
        peer.emissionprob_ = rng.dirichlet(np.ones(32), states)
        given = {"probabilities": peer.emissionprob_}
    else:
        given = {"means": rng.normal(size=(states, 2)), "variances": np.ones((states, 2))}
        peer = hmm.GaussianHMM(states, **options)
        peer.means_, peer.covars_ = given.values()
    peer.startprob_, peer.transmat_ = start, moves
    model = HMM.from_parameters(start, moves, **given).set_params(tol=0, max_iter=1, n_jobs=1)
    return model, peer, model.sample(STEPS, seed=0)[0].reshape(STEPS, -1)


def hidden_markov():
    """Our fit also scores its last parameters, which costs one more forward pass."""
    warnings.simplefilter("ignore", gmexp.ConvergenceWarning)
    calls = [("predict_marginals", "predict_proba"), ("predict", "predict"), ("fit", "fit")]
    for emission in ("categorical", "gaussian"):
        title = f"A {emission} HMM on {STEPS:,} steps and one thread: gmexp / hmmlearn"
        table(title, "States", "Forward-backward", "Viterbi", "One EM step", "Ten, on a fifth")
        ratios = []
        for states in (2, 4, 8, 16, 64):
            model, peer, x = hmm_pair(emission, states)
            with threadpool_limits(1):
                times = [
                    (best(getattr(model, ours), [x]), best(getattr(peer, theirs), x))
                    for ours, theirs in calls
                ]
                model.max_iter, peer.monitor_.n_iter, peer.n_iter = 10, 10, 10
                peer.monitor_.tol, x = -np.inf, x[: STEPS // 5]
                times.append((best(model.fit, [x]), best(peer.fit, x)))
            assert model.fit_report_.n_iter == peer.monitor_.iter == 10
            ratios.append([b / a for a, b in times])
            row(states, *(f"{duration(a)} / {duration(b)} = {b / a:.1f}x" for a, b in times))
        row("geometric mean", *(f"{ratio:.1f}x" for ratio in gmean(ratios)))


def whole_fits():
    """Each side stops at the same gain in log-likelihood: hmmlearn's default, and then ours."""
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    returns = np.loadtxt(DATA / "sequences/sp500.csv.gz", skiprows=1)[:, None]

    def theirs(x, gain):
        # Its default prior on the variances would swamp those of daily returns.
        options = {"implementation": "scaling", "n_iter": 2000, "tol": gain, "covars_prior": 0}
        fits = (hmm.GaussianHMM(3, random_state=seed, **options).fit(x) for seed in range(6))
        return max(fit.score(x) for fit in fits)

    title = "Three Gaussian states on the S&P 500, six starts, one thread: gmexp / hmmlearn"
    table(title, "Returns", "Stops at a gain of", "Fit", "Speed-up", "Log-likelihood")
    for name, x in ("raw", returns), ("percent", 100 * returns):
        for gain in 1e-2, HMM().tol * len(x):
            with threadpool_limits(1):
                a, model = timed(partial(HMM(3, tol=gain / len(x), n_jobs=1).fit, [x]), 3, 2)
                b, score = timed(partial(theirs, x, gain), 3, 2)
            times = f"{duration(a)} / {duration(b)}", f"{b / a:.1f}x"
            row(name, f"{gain:.2g}", *times, f"{model.log_prob([x])[0]:.2f} / {score:.2f}")


def other_fits():
    """Data that had no part in tuning. Both sides stop at hmmlearn's default gain."""
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    geyser, quakes = (
        np.loadtxt(DATA / f"sequences/{name}.csv.gz", delimiter=",", skiprows=1, ndmin=2)
        for name in ("geyser", "earthquakes")
    )
    sentences = read_conll(DATA / "sequences/ud_en_partut/train.conllu.gz")[:150]
    tags = sorted({word[3] for words in sentences for word in words})
    tagged = [np.array([[tags.index(word[3])] for word in words]) for words in sentences]
    rng, words = np.random.default_rng(0), letters(DATA)[0][0][::10]
    inked = [word.reshape(len(word), 4, -1).sum(axis=2) for word in words]
    inked = [counts + rng.random(counts.shape) for counts in inked]  # or a variance would collapse
    full = partial(hmm.GaussianHMM, covariance_type="full")
    cases = {
        "150 sentences' parts of speech": (tagged, 5, hmm.CategoricalHMM, "categorical", "diag"),
        "Written words' ink in 4 bands": (inked, 4, hmm.GaussianHMM, "gaussian", "diag"),
        "The same, with full covariances": (inked, 4, full, "gaussian", "full"),
        "A geyser's waits and durations": ([geyser[:, -2:]], 3, full, "gaussian", "full"),
        "Earthquakes a year": ([quakes[:, -1:].astype(int)], 3, hmm.PoissonHMM, "poisson", "diag"),
    }

    def theirs(peer, states, X):
        x, lengths = np.vstack(X), [len(steps) for steps in X]
        options = {"implementation": "scaling", "n_iter": 2000}
        fits = (peer(states, random_state=seed, **options).fit(x, lengths) for seed in range(6))
        return max(fit.score(x, lengths) for fit in fits)

    title = "Whole fits of six starts, on one thread: gmexp / hmmlearn"
    table(title, "Data", "States", "Fit", "Speed-up", "Log-likelihood")
    for name, (X, states, peer, emission, covariance) in cases.items():
        tol = 1e-2 / sum(map(len, X))
        model = HMM(states, emission=emission, covariance=covariance, tol=tol, n_jobs=1)
        with threadpool_limits(1):
            a, _ = timed(partial(model.fit, X), 3, 2)
            b, score = timed(partial(theirs, peer, states, X), 3, 2)
        times = f"{duration(a)} / {duration(b)}", f"{b / a:.1f}x"
        row(name, states, *times, f"{model.log_prob(X).sum():.2f} / {score:.2f}")


def best(call, argument):
    return timed(lambda: call(argument), 3, 2)[0]


def inducing_fit():
    first, rest = letters(DATA)
    start = perf_counter()
    _, peak, model = peak_memory(lambda: ChainCRF(**HANDWRITING, n_inducing=2000).fit(*rest))
    return perf_counter() - start, peak, 1 - model.score(*first)


def handwriting():
    first, rest = letters(DATA)
    gram = HANDWRITING["kernel"](np.vstack(first[0]))
    gram[np.diag_indices_from(gram)] += 1e-6
    with threadpool_limits(1):
        factoring, _ = timed(lambda: scipy.linalg.cholesky(gram.T, check_finite=False), 3)
        fitting, model = timed(lambda: ChainCRF(**HANDWRITING, n_jobs=1).fit(*first), 2)
    table("The RBF chain CRF on OCR letters", "Trained on", "Fit", "Cost", "Letters wrong")
    cost = f"{fitting / factoring:.1f} Cholesky factorisations, to {model.objective_:.3f}"
    row("fold 0, one thread", duration(fitting), cost, f"{1 - model.score(*rest):.2%}")
    with threadpool_limits(1):
        fitting, model = timed(lambda: ChainCRF("rbf", n_jobs=1).fit(*first), 1)
    cost = f"{fitting / factoring:.1f} Cholesky factorisations"
    row('fold 0, "rbf" with no tuning', duration(fitting), cost, f"{1 - model.score(*rest):.2%}")
    seconds, peak, error = isolated(inducing_fit)
    row("nine folds, 2,000 points", duration(seconds), f"{peak / 1e9:.2f} GB", f"{error:.2%}")


if __name__ == "__main__":
    main(
        ["python-crfsuite", "hmmlearn"],
        chunking,
        nine_labels,
        text_kernels,
        hidden_markov,
        whole_fits,
        other_fits,
        handwriting,
    )
