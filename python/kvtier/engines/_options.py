"""The options that every engine's adapter reads alike."""

import math
from collections.abc import Mapping
from typing import Any

import kvtier
from kvtier._core import _read_bytes

SHARING = ("server", "store", "model_version", "weights_never_change")


def read_flag(options: Mapping[str, Any], name: str) -> bool:
    """An engine's flags may leave it as text."""
    value = options.get(name, False)
    if str(value).lower() not in ("true", "false"):
        raise kvtier.InvalidArgumentError(f"{name} is {value!r}; it must be true or false")
    return str(value).lower() == "true"


def read_text(options: Mapping[str, Any], name: str) -> str | None:
    value = options.get(name)
    if value is None or (isinstance(value, str) and value):
        return value
    raise kvtier.InvalidArgumentError(f"{name} is {value!r}; it must be text that is not empty")


def read_stores(options: Mapping[str, Any]) -> list[str]:
    """The error repeats no value, which may hold a password."""
    value = options.get("store")
    urls = [] if value is None else [value] if isinstance(value, str) else value
    if isinstance(urls, list) and all(isinstance(url, str) and url for url in urls):
        return urls
    raise kvtier.InvalidArgumentError("store must be a URL, or a list of URLs")


def read_count(options: Mapping[str, Any], name: str, *, is_bytes: bool) -> int:
    """JSON has 8e9 as a float, and a flag may leave a number as text. Bytes are rounded down."""
    value = options[name]
    try:
        if not isinstance(value, bool) and (is_bytes or int(value) == float(value)):
            return value if isinstance(value, int) else math.floor(float(value))
    except (OverflowError, TypeError, ValueError):
        pass
    if is_bytes and isinstance(value, str):
        return _read_bytes(name, value)
    raise kvtier.InvalidArgumentError(f"{name} is {value!r}; it must be a whole number")
