"""kvtier under SGLang: a linker, and a plugin for HiCache. docs/sglang.md has the command lines."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvtier.engines.sglang._linker import KvtierLinker

__all__ = ["KvtierLinker"]


def __getattr__(name: str) -> object:
    """Imports SGLang only when the linker is asked for, so that the plugin loads without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._linker"), name)
