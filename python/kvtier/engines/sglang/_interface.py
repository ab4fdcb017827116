"""Checks that the installed SGLang is the one that kvtier was written for."""

import inspect
import logging
import pkgutil
from collections.abc import Callable
from importlib import metadata

TESTED_VERSIONS = ("1.0.1",)

_LOGGER = logging.getLogger("kvtier")


def check_hook(target: str, hook: Callable[..., object]) -> None:
    """Raises TypeError unless `hook`, after the original, takes what the method `target` does."""
    found = list(inspect.signature(pkgutil.resolve_name(target)).parameters)[1:]
    expected = list(inspect.signature(hook).parameters)[2:]
    if found != expected and expected != ["args", "kwargs"]:
        raise TypeError(f"{target} takes {found}, not {expected}")


def unrecognised(cause: Exception) -> str:
    return (
        f"kvtier does not recognise the interface of SGLang {metadata.version('sglang')}: {cause}. "
        f"It was tested with {', '.join(TESTED_VERSIONS)}."
    )


def warn_if_untested() -> None:
    if (version := metadata.version("sglang")) not in TESTED_VERSIONS:
        tested = ", ".join(TESTED_VERSIONS)
        _LOGGER.warning("kvtier was tested with SGLang %s, and this is %s", tested, version)
