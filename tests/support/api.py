"""Run this to write docs/api.md from the code. A test holds the two together."""

import importlib
import inspect
import re
from functools import cached_property
from importlib.util import find_spec

import networkx as nx

import gmexp
from gmexp.learning.rows.one_node import LatentPosterior
from gmexp.plugin import Family
from gmexp.plugin.estimator import Estimator
from places import ROOT

PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

These names and signatures are the public interface: a program that uses only them keeps working in
every later release. Anything that this page does not list is internal, with or without an
underscore. `help()` on a name says more, and the [manual](../README.md#manual) explains their use.
Objects also have the plain attributes that the manual names, such as a posterior's `exact` and an
estimator's `classes_`, and estimators have scikit-learn's `get_params` and `set_params`.
"""
MODULES = [
    "gmexp",
    "gmexp.arrays",
    "gmexp.formats",
    "gmexp.priors",
    "gmexp.kernels",
    "gmexp.likelihoods",
    "gmexp.plot",
    "gmexp.torch",
    "gmexp_plugins.gp",
    "gmexp_plugins.kernel_crf",
    "gmexp_plugins.hmm",
    "gmexp_plugins.discrete_dag",
    "gmexp_plugins.mixed_dag",
    "gmexp_plugins.discrete_mrf",
    "gmexp_plugins.gaussian_dag",
    "gmexp_plugins.gaussian_mrf",
    "gmexp.plugin",
    "gmexp.plugin.estimator",
    "gmexp.plugin.latent",
    "gmexp.plugin.chains",
    "gmexp.plugin.search",
    "gmexp.testing",
]
# Classes that also serve the core, and those of their members that are for others.
NARROWED = {
    "CliqueTable": "from_scopes scope table",
    "Labels": "discover code encode array index",
    "FitReport": "closed_form warn_if_unconverged",
    "Solution": "possible log_partition diagnostics marginals statistics joint mode sample",
    "TableEngine": "solve",
    "GaussianEngine": "solve",
    "GaussianSolution": "log_partition marginals statistics joint mode sample",
    "Description": "labels",
    "OnlineFilter": "update",
    "Process": "check_room",
    "Predictive": "of log_prob moments quantiles expected_statistics pull_inside",
}
HIDDEN = {
    "CRF": ("extra_repr",),
    "Estimator": ("saved_content",),
    "DiscreteModel": ("declared_factors", "get_state", "set_state"),
    "GaussianModel": ("declared_factors", "get_state", "set_state"),
    "ChainModel": ("set_state",),
    "Columns": ("incomplete", "read"),
    "Likelihood": ("check_log_prob",),
    "Normal": ("moments",),
    "MultivariateNormal": ("moments",),
    "Sum": ("reads",),
    "Product": ("reads",),
    "Tuning": ("check_names",),
    "Polynomial": ("hyperparameters",),
}
INTERNAL = {"ask", "describe", "plain_graph", "save_model", "saved_content"}  # the model protocol
# What users are handed, and never construct.
HANDED = {"Posterior", "Result", "HiddenMarkov", "Description"}
# Arguments that only the core passes.
UNLISTED = {
    "minimize": ("measure", "rounding"),
    "read_cells": ("strict",),
    "Chains": ("copy",),
    "Chains.expectations": ("by_chain",),
}


def page(with_torch):
    """Unless `with_torch`, the section that needs PyTorch is kept as it stands."""
    parts, seen = [INTRODUCTION], {Family, Estimator}
    for name in MODULES:
        if name == "gmexp.torch" and not with_torch:
            parts += re.findall(r"## `gmexp.torch`\n\n(?:\|.*\n)+", PAGE.read_text("utf-8"))
            continue
        module = importlib.import_module(name)
        members = [(key, getattr(module, key)) for key in module.__all__]
        members = [(key, value) for key, value in members if not inspect.ismodule(value)]
        members.sort(key=lambda item: len(getattr(item[1], "__mro__", ())))  # bases first
        parts.append(section(f"`{name}`", members, seen))
        if name == "gmexp":
            parts.append(section("What `compile` and `infer` return", returned(), seen, False))
    return "\n".join(parts)


def returned():
    pair = nx.DiGraph(["ab"])
    rows = {"a": [0, 1, 1, 0], "b": [0, 1, 0, 0]}
    for kind in ("discrete", "gaussian"):
        model = gmexp.compile(pair, f"{kind}_dag").fit(rows)
        yield f"{kind}_model", type(model)
        yield f"{kind}_posterior", type(model.infer())
    yield "mixed_model", type(gmexp.compile(pair, "mixed_dag").fit(rows))
    step = nx.DiGraph([(("a", -1), "a")])
    chain = gmexp.compile(gmexp.chain(step), "discrete_dag").fit({"a": rows["a"]})
    yield "chain_model", type(chain)
    yield "online_filter", type(chain.online("a"))
    yield "latent_posterior", LatentPosterior


def section(title, members, seen, constructed=True):
    rows = [f"## {title}\n", "| Name | Is |", "|---|---|"]
    for name, value in members:
        if not inspect.isclass(value):
            rows.append(row(name + signature(value), value))
            continue
        bare = name in HANDED or not constructed or issubclass(value, Exception)
        bases = [b for b in value.__mro__[1:-1] if b in seen or b.__module__ == "builtins"]
        head = name + ("" if bare else signature(value))
        rows.append(
            row(head, value, f" Extends `{bases[0].__name__}`." if bases else "", bold=True)
        )
        rows += [row(f".{key}{shown}", member) for key, shown, member in members_of(value, seen)]
        seen.add(value)
    return "\n".join(rows) + "\n"


def members_of(kind, seen):
    """Those that gmexp defines, unless a base that is listed already has the same."""
    for key in NARROWED.get(kind.__name__, "").split() or dir(kind):
        owner = next(base for base in kind.__mro__ if key in vars(base))
        member = vars(owner)[key]
        if key in HIDDEN.get(kind.__name__, ()) or (key in INTERNAL and kind is not Estimator):
            continue
        if (key.startswith("_") and key != "__call__") or not owner.__module__.startswith("gmexp"):
            continue
        shown = shape(kind, key)
        listed = [base for base in kind.__mro__[1:] if base in seen and hasattr(base, key)]
        if key == "score":  # each kind of estimator has its own measure
            listed = [base for base in listed if base.score is member]
        if shown is not None and not (listed and shape(listed[0], key) == shown):
            yield key, shown, getattr(kind, key) if shown else member


def shape(kind, key):
    """A method's signature, nothing for a property, and None for a plain value."""
    member = inspect.getattr_static(kind, key)
    if isinstance(member, property | cached_property) or type(member).__name__ == "_Result":
        return ""
    method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
    return signature(getattr(kind, key)) if method else None


def signature(function):
    found = inspect.signature(function).parameters.values()
    hidden = "self", *UNLISTED.get(function.__qualname__, ())
    shown = [p for p in found if p.name not in hidden and not p.name.startswith("_")]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in shown]))
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", re.sub("<function .*?>", "...", text))


def summary(value):
    needs = getattr(value, "needs", None)
    text = f"Set by {needs}." if needs else inspect.getdoc(value) or ""
    return text.split("\n\n")[0].replace("\n", " ")


def row(name, value, more="", bold=False):
    text, mark = summary(value).replace("|", "\\|"), "**" * bold
    return f"| {mark}`{name}`{mark} | {text}{more} |"


if __name__ == "__main__":
    PAGE.write_text(page(find_spec("torch") is not None), "utf-8")
