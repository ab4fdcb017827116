import os
from collections.abc import Iterable
from typing import Any, Literal, Protocol, TypeAlias

import torch
from typing_extensions import Buffer, Self

from kvtier.records import (
    CacheEvents,
    CacheStats,
    Hit,
    ModelIdentity,
    PageIndexStats,
    Plane,
    RequestScope,
    Reservation,
    TransferStats,
)

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...

class _CudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...

_Ints: TypeAlias = Iterable[int] | _Tensor
_Scale: TypeAlias = _Tensor | float | None
_Stream: TypeAlias = Stream | _CudaStream | int | None
_Device: TypeAlias = str | torch.device
_DType: TypeAlias = str | torch.dtype
_HostLayout: TypeAlias = Literal["page_major", "layer_first", "page_first", "page_first_direct"]
_Path: TypeAlias = Literal["auto", "direct", "staged", "mapped"]
_Unit: TypeAlias = Literal["pages", "slots"]
_Eviction: TypeAlias = Literal["learned", "lru"]
_StoreKeys: TypeAlias = Iterable[bytes | str]

__version__: str

def reshape_and_cache(
    key: _Tensor,
    value: _Tensor,
    key_cache: _Tensor,
    value_cache: _Tensor,
    slot_mapping: _Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
) -> None:
    """Writes rows [tokens, heads, head_size] to their slots. A negative slot is padding.

    `key_cache` is [blocks, heads, head_size / x, block_size, x], and `value_cache` is
    [blocks, heads, head_size, block_size].
    """

def reshape_and_cache_flash(
    key: _Tensor,
    value: _Tensor,
    key_cache: _Tensor,
    value_cache: _Tensor,
    slot_mapping: _Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: _Scale = None,
    v_scale: _Scale = None,
) -> None:
    """The same for caches [blocks, block_size, heads, head_size] with any strides."""

def concat_and_cache_mla(
    kv_c: _Tensor,
    k_pe: _Tensor,
    kv_cache: _Tensor,
    slot_mapping: _Tensor,
    kv_cache_dtype: str = "auto",
    scale: _Scale = None,
) -> None:
    """Writes each row of `kv_c`, then of `k_pe`, to its slot of [blocks, block_size, size]."""

def copy_blocks(
    key_caches: Iterable[_Tensor],
    value_caches: Iterable[_Tensor],
    src: _Ints | None = None,
    dst: _Ints | None = None,
    *,
    block_mapping: _Tensor | None = None,
) -> None:
    """Copies block `src[i]` to `dst[i]` in every cache. Alone, `src` is an [n, 2] mapping."""

def check_indices(device: _Device = "auto") -> None:
    """Raises OutOfRangeError if a kernel that has run met an index past the end. Never waits."""

def devices() -> list[str]:
    """The names of the devices present: "cpu", then each GPU."""

class Closable:
    def close(self) -> None:
        """Lets go now, as dropping the object would. What others still use stays alive."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

class Stream:
    """An asynchronous stream of our own, on the CPU too."""
    def __init__(self, device: _Device = "auto") -> None: ...
    @property
    def device(self) -> str: ...
    @property
    def handle(self) -> int: ...
    def synchronize(self, timeout: float | None = None) -> None: ...

class KvGeometry:
    """What one page holds."""
    @staticmethod
    def mha(
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        value_head_dim: int = 0,
        dtype: _DType = "bfloat16",
        page_size: int = 16,
        layout: Literal["token_major", "head_major", "blocked"] = "token_major",
    ) -> KvGeometry: ...
    @staticmethod
    def mla(
        *,
        layers: int,
        latent_dim: int = 512,
        rope_dim: int = 64,
        dtype: _DType = "bfloat16",
        page_size: int = 16,
    ) -> KvGeometry: ...
    @staticmethod
    def from_planes(planes: Iterable[Plane], *, dtype: _DType, page_size: int) -> KvGeometry: ...
    def with_side_planes(self, planes: Iterable[Plane]) -> KvGeometry: ...
    @property
    def planes(self) -> list[Plane]:
        """Ordered by layer, and within a layer K before V."""
    @property
    def layers(self) -> int: ...
    @property
    def page_size(self) -> int: ...
    @property
    def page_bytes(self) -> int: ...
    @property
    def dtype(self) -> str: ...

class Pool(Closable):
    @property
    def device(self) -> str: ...
    @property
    def geometry(self) -> KvGeometry: ...
    @property
    def pages(self) -> int: ...
    @property
    def free_pages(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    def layer(self, layer: int) -> tuple[torch.Tensor, ...]:
        """A zero-copy tensor [pages, ...] for each of the layer's planes. It keeps the pool."""
    def allocate(self, count: int, stream: _Stream = None) -> list[int]:
        """Takes pages, and orders `stream` behind their last use."""
    def free(self, pages: _Ints, after: Transfer | _Stream = None) -> None:
        """Gives pages back at once. Their next owner waits for `after`."""

class DevicePool(Pool):
    def __init__(
        self,
        geometry: KvGeometry,
        *,
        device: _Device = "auto",
        bytes: int = 0,
        pages: int = 0,
        padding_page: bool = False,
    ) -> None:
        """Allocates zeroed memory. Set one of `bytes` and `pages`."""
    @staticmethod
    def borrow(
        geometry: KvGeometry, tensors: Iterable[_Tensor], *, padding_page: bool = False
    ) -> DevicePool:
        """Uses one tensor [pages, ...] or [slots, ...] for each plane, with its strides."""

class HostPool(Pool):
    def __init__(
        self,
        device_pool: DevicePool,
        *,
        ratio: float = 0.0,
        bytes: int = 0,
        pages: int = 0,
        layout: _HostLayout = "page_major",
        ranks_on_machine: int = 1,
    ) -> None:
        """Allocates zeroed, pinned memory. Set one of `ratio`, `bytes` and `pages`."""
    @staticmethod
    def borrow(device_pool: DevicePool, tensors: Iterable[_Tensor]) -> HostPool:
        """Uses one CPU tensor for each plane, and pins what is not pinned yet."""
    @staticmethod
    def borrow_buffer(device_pool: DevicePool, buffer: _Tensor, *, layout: _HostLayout) -> HostPool:
        """The same for one contiguous tensor that holds whole pages in `layout`."""
    @property
    def layout(self) -> _HostLayout | None: ...

class Transfer:
    """A backup or load that has been queued. Dropping it does not cancel it."""
    def wait(self, stream: _Stream = None) -> None:
        """Orders later work on `stream` behind the transfer."""
    def wait_layer(self, layer: int, stream: _Stream = None) -> None: ...
    def done(self) -> bool:
        """Whether it has ended. Raises its error if it failed."""
    def synchronize(self, timeout: float | None = None) -> None:
        """Blocks until it has ended. Raises its error if it failed."""

class TransferEngine(Closable):
    """A transfer runs behind what `stream` holds, and behind earlier ones in its direction."""
    def __init__(
        self,
        device_pool: DevicePool,
        host_pool: HostPool,
        *,
        staging_bytes: int = ...,
        path: _Path = "auto",
        max_kernel_blocks: int = 0,
    ) -> None: ...
    def backup(
        self, device: _Ints, host: _Ints, stream: _Stream = None, *, unit: _Unit = "pages"
    ) -> Transfer: ...
    def load(
        self,
        host: _Ints,
        device: _Ints,
        stream: _Stream = None,
        *,
        unit: _Unit = "pages",
        layers: range | None = None,
    ) -> Transfer:
        """Loads all layers one after another, or `layers` as one piece."""
    def stats(self) -> TransferStats: ...

class PageHasher:
    """Derives page keys, equal in every process and on every machine."""
    def __init__(self, identity: ModelIdentity, geometry: KvGeometry) -> None: ...
    def keys(self, tokens: _Ints, scope: RequestScope | None = None) -> list[bytes]: ...
    def keys_from_digests(
        self, digests: Iterable[bytes | str], scope: RequestScope | None = None
    ) -> list[bytes]:
        """Keys from an engine's own digest of each page, of any length."""

class PageIndex:
    """Maps any 32-byte keys to the page ids of one tier, and decides what to evict."""
    def __init__(
        self, pages: int, *, page_size: int = 16, eviction: _Eviction = "learned"
    ) -> None: ...
    def lookup(self, keys: Iterable[bytes]) -> int:
        """How many of `keys`, from the first, are published."""
    def hold(self, keys: Iterable[bytes]) -> list[int]:
        """Holds those keys and returns their pages."""
    def release(self, keys: Iterable[bytes]) -> None: ...
    def reserve(self, keys: Iterable[bytes], parent: bytes | None = None) -> Reservation:
        """Finds pages for the keys that it lacks. Publish or abandon each."""
    def publish(self, keys: Iterable[bytes]) -> None: ...
    def abandon(self, keys: Iterable[bytes]) -> None: ...
    def touch(self, keys: Iterable[bytes]) -> None:
        """Tells the policy that one request used `keys`."""
    def evict(self, count: int) -> list[bytes]: ...
    def stats(self) -> PageIndexStats: ...

class PageStore(Closable):
    """Pages of bytes under keys of up to 64 bytes. A miss is False, and other failures raise."""
    def contains(self, keys: _StoreKeys, *, timeout: float | None = 10.0) -> list[bool]: ...
    def get(
        self, keys: _StoreKeys, pages: Iterable[Buffer | _Tensor], *, timeout: float | None = 10.0
    ) -> list[bool]:
        """Fills each of `pages`, which must have the size of what was put."""
    def put(
        self, keys: _StoreKeys, pages: Iterable[Buffer | _Tensor], *, timeout: float | None = 10.0
    ) -> None: ...
    def erase(self, keys: _StoreKeys, *, timeout: float | None = 10.0) -> None: ...

def open_store(url: str) -> PageStore:
    """Opens "file:///DIR?size=20GiB" or "redis://HOST:PORT"."""

def open_disk_store(
    directory: str | os.PathLike[str], *, bytes: int, direct_io: bool = True, io_uring: bool = True
) -> PageStore: ...
def stack_stores(stores: Iterable[PageStore | str]) -> PageStore:
    """One store made of several, nearest first."""

class Prefix(Closable):
    """The cached pages found for a request, held until it is closed or begun."""
    @property
    def hit(self) -> Hit: ...
    @property
    def cached_tokens(self) -> int: ...
    def truncate(self, tokens: int) -> None: ...

class Prefetch(Closable):
    """A request whose pages are being fetched from storage. Closing it stops the fetch."""
    def done(self) -> bool: ...
    def take(self, timeout: float | None = None) -> Prefix:
        """Waits up to `timeout`, stops the fetch, and matches what has arrived."""

class Sequence(Closable):
    """A running request. Closing it ends the request, and its full pages stay cached."""
    @property
    def hit(self) -> Hit: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def computed_tokens(self) -> int: ...
    @property
    def known_tokens(self) -> int: ...
    @property
    def pages(self) -> list[int]: ...
    def check(self) -> None:
        """Raises once a transfer or the device has failed."""
    def append(self, tokens: _Ints) -> None: ...
    def truncate(self, tokens: int) -> None: ...
    def fork(self) -> Sequence: ...
    def suspend(self) -> None:
        """Moves it to the host. The next step that names it resumes it."""

class Step(Closable):
    """One forward pass. Closing it before `commit` abandons it. It fills int32 CPU tensors."""
    @property
    def rows(self) -> int: ...
    @property
    def tokens(self) -> int: ...
    @property
    def max_pages(self) -> int: ...
    @property
    def total_pages(self) -> int: ...
    def fill_page_tables(self, tables: _Tensor, padding: int = 0) -> None: ...
    def fill_page_tables_csr(self, offsets: _Tensor, pages: _Tensor) -> None: ...
    def fill_lengths(self, lengths: _Tensor) -> None: ...
    def fill_slots(self, slots: _Tensor) -> None:
        """The slot of each new token, padded with -1. `slots` may be int64."""
    def wait(self, stream: _Stream = None) -> None: ...
    def wait_layer(self, layer: int, stream: _Stream = None) -> None:
        """Call this, or `wait`, before reading or writing a layer."""
    def commit(self, stream: _Stream = None) -> None: ...

class KvCache(Closable):
    """A prefix cache over all tiers: tokens in, page tables out."""
    def __init__(
        self,
        device_pool: DevicePool,
        host_pool: HostPool,
        *,
        identity: ModelIdentity | None = None,
        backup: Literal["write_through", "write_back", "selective"] = "write_through",
        eviction: _Eviction = "learned",
        max_events: int = 0,
        staging_bytes: int = ...,
        path: _Path = "auto",
        max_kernel_blocks: int = 0,
        store: PageStore | str | None = None,
        max_queued_pages: int = 0,
        max_prefetch_pages: int = 0,
        store_timeout: float = 10.0,
        fetch_threads: int = 2,
    ) -> None: ...
    def match(self, tokens: _Ints, scope: RequestScope | None = None) -> Prefix:
        """Holds the longest run of pages in memory that leaves a token to compute."""
    def prefetch(self, tokens: _Ints, scope: RequestScope | None = None) -> Prefetch:
        """In place of `match`: also fetches what storage has, in the background."""
    def lookup(self, tokens: _Ints, scope: RequestScope | None = None) -> Hit:
        """What `match` would find, with no side effects."""
    def pin(self, tokens: _Ints, scope: RequestScope | None = None) -> Prefix:
        """Like `match`, but up to the last token."""
    def begin(self, prefix: Prefix) -> Sequence:
        """Starts the request, and closes `prefix`."""
    def prepare(self, batch: Iterable[tuple[Sequence, int]], stream: _Stream = None) -> Step:
        """Finds pages for each sequence's next tokens, or raises ResourceExhaustedError."""
    @property
    def available_pages(self) -> int: ...
    def set_weights_version(self, version: str | bytes) -> None: ...
    def clear(self, tier: Literal["device", "host"]) -> None: ...
    def drain(self, timeout: float | None = None) -> None:
        """Waits for all transfers, stores and fetches. Those queued meanwhile can prolong it."""
    def stats(self) -> CacheStats: ...
    def take_events(self) -> CacheEvents: ...
