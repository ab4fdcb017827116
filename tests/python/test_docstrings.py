"""Every public name has a docstring, where help() finds it."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import kvtier


def public_modules(module):
    yield module.__name__
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{module.__name__}.{child.name}"))


def prose(thing):
    """Its docstring, without the signatures that nanobind and dataclasses write there."""
    paragraphs = (thing.__doc__ or "").split("\n\n")
    return "\n\n".join(text for text in paragraphs if not re.match(r"\w*\(", text))


def docstrings_of(name, thing):
    yield name, prose(thing)
    for owner in getattr(thing, "__mro__", ()):
        for member, value in vars(owner).items() if owner.__module__.startswith("kvtier") else ():
            if not member.startswith("_") and (callable(value) or hasattr(value, "__get__")):
                yield f"{name}.{member}", prose(value)


def docstrings_in_source(name, folder):
    """For an adapter's class, which cannot be imported without its engine."""
    nodes = (node for file in folder.glob("*.py") for node in ast.parse(file.read_bytes()).body)
    [found] = (node for node in nodes if isinstance(node, ast.ClassDef) and node.name == name)
    yield name, ast.get_docstring(found)
    for node in found.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            yield f"{name}.{node.name}", ast.get_docstring(node)


@pytest.mark.parametrize("path", list(public_modules(kvtier)))
def test_every_public_name_has_a_docstring(path):
    module = importlib.import_module(path)
    docstrings = [(path, module.__doc__)]
    for name in () if path == "kvtier.engines" else module.__all__:
        if name not in vars(module):
            docstrings += docstrings_in_source(name, Path(module.__file__).parent)
        elif callable(thing := vars(module)[name]):
            docstrings += docstrings_of(name, thing)
    assert [name for name, text in docstrings if not text] == []


def test_compiled_names_have_the_docstrings_of_the_stub():
    stub = ast.parse(Path(kvtier.__file__).with_name("_core.pyi").read_bytes())
    cache = next(node for node in stub.body if getattr(node, "name", "") == "KvCache")
    assert prose(kvtier.KvCache) == ast.get_docstring(cache)
    for node in cache.body[1:]:
        assert prose(vars(kvtier.KvCache)[node.name]) == (ast.get_docstring(node) or "")
