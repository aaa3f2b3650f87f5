"""Mutates our own small files, and lets each parser give only a result or a gmexp error.

    python tests/support/fuzz.py [CPU seconds for each parser] [parser ...]

The tests run a few hundred rounds of it.
"""

import io
import random
import re
import resource
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from time import process_time
from traceback import extract_tb

import networkx as nx
import numpy as np

import gmexp
from network_files import MARKOV, NOISY_MAX, SAMPLES
from places import ROOT

SLOWEST = 5  # CPU seconds for one file
TOKEN = re.compile(rb"[\w.]+|\s+|.")
ODD = [
    *b"\xff \xc3\xa9 \0 \" ' - default 1e999 1e-999 0 -1 64 2147483648 &e; nan".split(),
    *b"null true [] {} [[".split(),
    *[b"", b"\r", b"9" * 5000, b"(" * 3000, b"[" * 3000, b"property function max;"],
]
WEATHER = gmexp.load(ROOT / "examples" / "sprinkler.toml")
GROWTH = gmexp.compile(nx.DiGraph([("mm", "height")]), "gaussian_dag")
SPECIFICATIONS = re.findall(
    r"```toml\n(.*?)```", (ROOT / "docs/specifications.md").read_text(), re.S
)
SHEETS = [
    'rain,wet,mm,height\nno,"no",1.5,2\nyes,,NA,"1,234.5"\n',
    "Rain, by day;;\r\n\r\nRain;mm;height\r\nyes;1,5;1.234\r\n;;\r\nNO;-2;3e2\r\n",
    '"rain" "mm"\n"1" "no" 0.25\n"2" NA 7\n',
]
CORPORA = [
    "-DOCSTART- -X- O\n\nIt PRP B-NP\ncost VBD B-VP\n\n# # B-NP\n",
    "# text = don't\n"
    + "".join(row + "\t_" * 8 + "\n" for row in ["1-2\tdon't", "1\tdo", "2\tnot"]),
]


def a_model(path):
    model = gmexp.load(path)
    if path.suffix != ".gmexp" and path.suffix != ".toml":
        try:
            marginals = model.infer(memory_limit=2**24).marginals()
        except gmexp.ImpossibleEvidenceError:  # an MRF may have no mass
            return
        assert all(np.isclose(marginal.sum(), 1) for marginal in marginals.values())


def rows(path):
    for model in (None, GROWTH):
        with suppress(gmexp.DataError):
            gmexp.formats.read_data(path, model=model)
    frame = gmexp.formats.read_data(path, model=WEATHER)
    if "rain" in frame:
        assert set(frame["rain"].dropna()) <= {"no", "yes"}


def sentences(path):
    for sentence in gmexp.formats.read_conll(path):
        assert len({len(row) for row in sentence}) == 1


def members(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("model.json"), archive.read("arrays.bin")


def zipped(text, arrays):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("model.json", text)
        archive.writestr("arrays.bin", arrays)
    return packed.getvalue()


def texts(*contents):
    return [(content.encode(), None) for content in contents]


# By suffix: how to read one, what it may raise, and the files to start from.
PARSERS = {suffix: (a_model, gmexp.ModelError, texts(text)) for suffix, text in SAMPLES.items()}
PARSERS[".bif"][2].extend(texts((ROOT / "examples" / "asia.bif").read_text()))
PARSERS[".xdsl"][2].extend(texts(NOISY_MAX))
PARSERS[".uai"][2].extend(texts(MARKOV))
PARSERS[".evid"] = gmexp.formats.read_evidence, gmexp.GmexpError, texts("2 0 1 3 0", "1\n1 4 1\n")
PARSERS[".toml"] = a_model, gmexp.ModelError, texts(*SPECIFICATIONS)
PARSERS[".csv"] = rows, gmexp.DataError, texts(*SHEETS)
PARSERS[".conll"] = sentences, gmexp.DataError, texts(*CORPORA)
ARCHIVES = sorted(ROOT.glob("tests/saved/*.gmexp"))
PARSERS[".gmexp"] = a_model, gmexp.ModelError, [*map(members, ARCHIVES)]


def mutated(text, rng):
    pieces = TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        start, other = rng.randrange(len(pieces) + 1), rng.randrange(len(pieces) + 1)
        new = rng.choice([[rng.choice(ODD)], pieces[other : other + rng.choice([1, 1, 1, 5, 30])]])
        pieces[start : start + rng.choice([0, 1, 1, 1, 4, 30])] = new
    return b"".join(pieces)


def fuzz(suffix, rounds=sys.maxsize, seconds=np.inf, seed=0):
    """How many files had each outcome. The first file of each kind of failure is left on disk."""
    (read, allowed, seeds), rng, outcomes = PARSERS[suffix], random.Random(seed), Counter()
    path, end = Path(tempfile.mkdtemp(), f"mutant{suffix}"), process_time() + seconds
    while outcomes.total() < rounds and (start := process_time()) < end:
        text, arrays = rng.choice(seeds)
        text = mutated(text, rng)
        path.write_bytes(text if arrays is None else zipped(text, arrays))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                read(path)
                outcome = "read"
            except allowed:
                outcome = "refused"
            except Exception as error:
                calls = extract_tb(error.__traceback__)
                outcome = f"{type(error).__name__} by {' > '.join(at.name for at in calls[-4:])}"
        outcome = outcome if process_time() - start < SLOWEST else "slow"
        if outcome not in ("read", "refused", *outcomes):
            print(shutil.copy(path, tempfile.mkdtemp()), outcome, flush=True)
        outcomes[outcome] += 1
    shutil.rmtree(path.parent)
    return outcomes


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30,) * 2)
    warnings.simplefilter("error")
    for name in sys.argv[2:] or PARSERS:
        print(name, dict(fuzz(name, seconds=float([*sys.argv, 600][1]), seed=1)), flush=True)
