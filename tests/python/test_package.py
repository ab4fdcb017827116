"""The package as a whole."""

import ast
from pathlib import Path

from kvtier import _core
from support import run_python


def test_it_works_without_torch_and_exits_with_work_in_flight():
    program = """
import sys, kvtier
pool = kvtier.DevicePool(kvtier.KvGeometry.mla(layers=1), pages=4)
engine = kvtier.TransferEngine(pool, kvtier.HostPool(pool, pages=4))
stream = kvtier.Stream()
stream._sleep(100)
engine.backup([0], [1], stream)
print("torch" in sys.modules)
"""
    assert run_python("-c", program) == "False\n"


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
            signature = actual.__doc__.splitlines()[0]
            declared = ast.parse(f"def {signature}: ...").body[0]
            assert parameters(stubs[name]) == parameters(declared), signature


def test_the_type_stubs_match_the_extension():
    check_stubs(_core, ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text()).body)
