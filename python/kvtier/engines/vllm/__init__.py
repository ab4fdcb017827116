"""kvtier as the host tier of vLLM's OffloadingConnector. docs/engines.md has the command line."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvtier.engines.vllm._spec import KvtierSpec

__all__ = ["KvtierSpec"]


def __getattr__(name: str) -> object:
    """Imports vLLM only when KvtierSpec is asked for, so that the copier loads without it."""
    if name != "KvtierSpec":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvtier.engines.vllm._spec import KvtierSpec

    return KvtierSpec
