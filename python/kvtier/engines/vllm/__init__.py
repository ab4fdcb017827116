"""kvtier as vLLM's host tier. docs/vllm.md has the command lines."""

import contextlib
import importlib
import logging
from typing import TYPE_CHECKING

from kvtier.engines import _log

if TYPE_CHECKING:
    from kvtier.engines.vllm._connector import KvtierConnector
    from kvtier.engines.vllm._spec import KvtierSpec

__all__ = ["KvtierConnector", "KvtierSpec"]
_MODULES = {"KvtierConnector": "_connector", "KvtierSpec": "_spec"}


def __getattr__(name: str) -> object:
    """Imports vLLM only when a class is asked for, so that the copier loads without it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Before the import, which may warn.
    _log.sign_lines()
    _log.log_through(logging.getLogger("vllm"))
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def _register() -> None:
    """Every vLLM calls this through an entry point, perhaps twice, so it must never stop one."""
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector("KvtierConnector", __name__, "KvtierConnector")
