"""Build the manual as a site, in build/docs.

The pages are plain Markdown that also reads well in a repository. So Sphinx gets a copy of them,
with a sidebar from the README's list, a page for each example, and a reference for autodoc to fill.
"""

import importlib
import inspect
import re
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

from sphinx.cmd.build import build_main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCE, SITE = ROOT / "build" / "docs-source", ROOT / "build" / "docs"

sys.path.append(str(ROOT / "tests" / "support"))
import api  # noqa: E402 (what is public is decided there)


def write(name, text):
    (SOURCE / name).parent.mkdir(parents=True, exist_ok=True)
    (SOURCE / name).write_text(text, "utf-8")


def read(path):
    """A page, with its links to the README and the examples led to their pages."""
    text = re.sub(r"(\]\([./]*)README\.md", r"\1index.md", path.read_text("utf-8"))
    return re.sub(r"(\]\([./]*examples/\w+)(\.py|/[\w/.]+)?\)", r"\1.md)", text)


def toctree(caption, pages):
    return "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])


def copy_pages(reference):
    shutil.copytree(ROOT / "docs" / "images", SOURCE / "docs" / "images")
    for page in [ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")]:
        write(page.relative_to(ROOT), read(page))
    index = read(ROOT / "README.md")
    for group in index.split("\n## Manual\n")[1].split("\n### ")[1:]:
        index += toctree(group.split("\n")[0], re.findall(r"\]\(([\w/]+)\.md\)", group))
    write("index.md", index + toctree("Docstrings", reference))


def write_examples():
    examples = ROOT / "examples"
    plugin = examples / "plugin"
    sources = sorted([*plugin.glob("*.py"), *plugin.glob("gmexp_*/*.py*")])
    package = [plugin / "pyproject.toml", *sources]
    pages = {path: [path] for path in examples.glob("*.py")} | {plugin: package}
    for example, files in pages.items():
        text = f"---\norphan: true\n---\n# examples/{example.name}\n"
        for path in files:
            if path != example:
                text += f"\n## `{path.relative_to(example).as_posix()}`\n"
            language = {".toml": "toml", ".pyx": "cython"}.get(path.suffix, "python")
            text += f"\n```{language}\n{path.read_text('utf-8')}```\n"
        write(f"examples/{example.stem}.md", text)


def import_without_torch():
    """Import gmexp.torch for its docstrings, so that the site does not need PyTorch."""
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("gmexp/torch/*.py"))
    names = set(re.findall(r"(?:from|import) (torch[\w.]*)", source))
    stand_in = MagicMock(__spec__=ModuleSpec("torch", None))
    stand_in.nn.Module = object
    stand_in.no_grad.return_value = lambda method: method
    sys.modules.update(dict.fromkeys(names, stand_in))
    importlib.import_module("gmexp.torch")
    for name in names:
        del sys.modules[name]  # SciPy would take the stand-in for PyTorch


def write_reference():
    """A page of autodoc directives for each section of docs/api.md. Returns the pages' names."""
    sections, seen = {}, set()
    for name in api.MODULES:
        module = importlib.import_module(name)
        members = [(name, key, getattr(module, key)) for key in module.__all__]
        sections[name] = name, sorted(members, key=lambda member: inspect.isclass(member[2]))
        if name == "gmexp":
            returned = [(kind.__module__, kind.__name__, kind) for _, kind in api.returned()]
            sections["models"] = "Models and posteriors", returned
    for page, (title, members) in sections.items():
        lines = [title, "=" * len(title), ""]
        for module, name, value in members:
            again = [":no-index:"] * (id(value) in seen)
            if inspect.isclass(value):
                bare = page == "models" or name in api.HANDED or issubclass(value, Exception)
                lines += class_entry(f"{module}::{name}", value, bare, again)
            elif callable(value):
                lines += directive(f"autofunction:: {module}::{name}{narrowed(value)}", again)
            seen.add(id(value))
        write(f"reference/{page}.rst", "\n".join(lines))
    return [f"reference/{page}" for page in sections]


def class_entry(path, kind, bare, options):
    """A class and its public members, inherited ones too. `bare` hides its constructor."""
    lines = directive(f"autoclass:: {path}{'()' if bare else narrowed(kind)}", options)
    for key, signature, member in api.members_of(kind, set()):
        if hasattr(member, "needs"):
            entry = [*directive(f"attribute:: {key}", options), f"   {api.summary(member)}", ""]
        else:
            role = "automethod" if signature else "autoproperty"
            entry = directive(f"{role}:: {path}.{key}{narrowed(member)}", options)
        lines += [f"   {line}" for line in entry]
    return lines


def narrowed(value):
    """The signature, if the reference lists only some of the arguments."""
    return api.signature(value) if getattr(value, "__qualname__", "") in api.UNLISTED else ""


def directive(head, options):
    return [f".. {head}", *(f"   {option}" for option in options), ""]


if __name__ == "__main__":
    for folder in SOURCE, SITE:
        shutil.rmtree(folder, ignore_errors=True)
    import_without_torch()
    copy_pages(write_reference())
    write_examples()
    cache = SOURCE / ".doctrees"
    sys.exit(build_main(["-qW", "-c", str(HERE), "-d", str(cache), str(SOURCE), str(SITE)]))
