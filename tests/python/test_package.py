"""The package as a whole."""

import ast
import dataclasses
import pickle
import pkgutil
from pathlib import Path

import pytest

import kvtier
from kvtier import _core


def parameters(function):
    """Names, with "*" before the keyword-only ones and "=" after those with a default."""
    spec = function.args
    required = len(spec.args) - len(spec.defaults)
    names = [argument.arg + "=" * (i >= required) for i, argument in enumerate(spec.args)]
    keywords = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
    return names + [f"*{argument.arg}" + "=" * bool(default) for argument, default in keywords]


def check_stubs(scope, body):
    kinds = (ast.FunctionDef, ast.ClassDef)
    stubs = {node.name: node for node in body if isinstance(node, kinds)}
    public = {name for name in vars(scope) if not name.startswith("_")}
    assert public == {name for name in stubs if not name.startswith("_")}
    for name in public | ({"__init__"} & stubs.keys()):
        actual = vars(scope)[name]
        if isinstance(actual, type):
            check_stubs(actual, stubs[name].body)
        elif not isinstance(actual, property):
            signatures = actual.__doc__.split("\n\n")[0].splitlines()
            declared = [parameters(ast.parse(f"def {line}: ...").body[0]) for line in signatures]
            overloads = [parameters(node) for node in body if getattr(node, "name", "") == name]
            assert set(map(tuple, overloads)) == set(map(tuple, declared)), signatures


def test_the_type_stubs_match_the_extension():
    check_stubs(_core, ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text()).body)


def test_only_the_documented_modules_are_public():
    modules = {module.name for module in pkgutil.iter_modules(kvtier.__path__)}
    public = {name for name in modules if not name.startswith("_")}
    assert public <= {"cache_ops", "engines", "metrics", "transformers"}


def test_records_take_their_fields_by_name():
    records = [kind for kind in vars(kvtier).values() if dataclasses.is_dataclass(kind)]
    assert kvtier.Hit in records
    assert all(field.kw_only for kind in records for field in dataclasses.fields(kind))


def test_records_and_errors_are_pickled_under_their_public_names():
    with pytest.raises(kvtier.Error) as raised:
        kvtier.DevicePool(kvtier.KvGeometry.mla(layers=1), device="cuda:999", pages=1)
    pickled = pickle.dumps((raised.value, kvtier.RequestScope(salt="a")))
    error, scope = pickle.loads(pickled)
    assert (str(error), error.code, scope.salt) == (str(raised.value), raised.value.code, "a")
    assert b"kvtier._" not in pickled
