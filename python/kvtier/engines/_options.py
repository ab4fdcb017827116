"""The options that every engine's adapter reads alike."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import kvtier
from kvtier._core import _read_bytes

SHARING = ("server", "store", "model_version", "weights_never_change")
# HostCache's limit.
MOST_KEYS_IN_A_CALL = 1 << 20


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


def read_eviction(options: Mapping[str, Any]) -> Literal["learned", "lru"]:
    match options.get("eviction_policy", "learned"):
        case "learned":
            return "learned"
        case "lru":
            return "lru"
        case other:
            raise kvtier.InvalidArgumentError(
                f'eviction_policy is {other!r}; it must be "learned" or "lru"'
            )


def read_server(options: Mapping[str, Any], sizes: Iterable[str]) -> str | None:
    """Refuses beside it the options of a private server, whose size `sizes` name."""
    server = read_text(options, "server")
    if server and "://" in server:
        raise kvtier.InvalidArgumentError("server is a URL; it must be the path of a socket")
    for name in (*sizes, "store", "eviction_policy"):
        if server and name in options:
            flag = {"store": "--store", "eviction_policy": "--eviction"}.get(name, "--size")
            raise kvtier.InvalidArgumentError(
                f"both server and {name} are set; drop {name}, and give kvtier serve {flag}"
            )
    return server


def read_sharing(options: Mapping[str, Any]) -> bool:
    """Whether other engines or later runs can find the pages. If not, none needs an identity."""
    shares = bool(read_text(options, "server") or read_stores(options))
    for name in ("model_version", "weights_never_change"):
        if name in options and not shares:
            raise kvtier.InvalidArgumentError(f"{name} is set, but neither server nor store")
    return shares


def read_packing(options: Mapping[str, Any], dtype: str) -> bool:
    """For a KV cache of `dtype`."""
    packs = read_flag(options, "packed_pages")
    if packs and dtype != "bfloat16":
        raise kvtier.InvalidArgumentError(
            f"packed_pages is set, but the KV cache is {dtype}; only bfloat16 can be packed"
        )
    return packs


def geometry_of_bytes(planes: Sequence[kvtier.PlaneSpec], *, packs: bool) -> kvtier.KvGeometry:
    """For an engine's tensors as bytes, of which those that hold bfloat16 have a role.

    Its dtype is bfloat16 only if its host pages are to be packed.
    """
    if not packs:
        opaque = [dataclasses.replace(plane, role="other") for plane in planes]
        return kvtier.KvGeometry.from_planes(opaque, dtype="float8_e5m2", page_size=1)
    try:
        geometry = kvtier.KvGeometry.from_planes(planes, dtype="bfloat16", page_size=1)
        kvtier.packed_page_bytes(geometry)
    except kvtier.InvalidArgumentError as error:
        raise kvtier.InvalidArgumentError(f"packed_pages is set, but {error}") from error
    return geometry


def host_layout(geometry: kvtier.KvGeometry) -> Literal["packed", "page_major"]:
    """For a result of `geometry_of_bytes`."""
    return "packed" if geometry.dtype == "bfloat16" else "page_major"


def host_page_bytes(geometry: kvtier.KvGeometry) -> int:
    """The same."""
    is_packed = host_layout(geometry) == "packed"
    return kvtier.packed_page_bytes(geometry) if is_packed else geometry.page_bytes


def page_stride(page_bytes: int) -> int:
    """What a page takes of a server's memory."""
    return page_bytes if page_bytes < 1 << 16 else -(-page_bytes // 4096) * 4096
