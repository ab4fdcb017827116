"""A KV cache for LLM serving, across GPU memory, pinned host memory and storage.

These hold wherever a docstring says nothing else.

Threads: any thread may use, close or drop any object.
Ownership: a call keeps no argument, and copies lists in host memory before it returns.
Order: a call touches no stream and does not wait. A `stream` of None is PyTorch's current stream
on a GPU. On the CPU it is the calling thread, which blocks where a stream would be made to wait.
A call that is said to block releases the GIL and answers Ctrl-C.
Units: a size is bytes, or a str such as "8GiB". A time is seconds, or a str such as "500ms".
Errors: a failed call raises an `Error`, and one that does not fit the signature a TypeError.
"""

from kvtier import cache_ops
from kvtier._core import (
    DevicePool,
    HostCache,
    HostFetch,
    HostPin,
    HostPool,
    KvCache,
    KvGeometry,
    ModelGeometry,
    PageHasher,
    PageIndex,
    PageStore,
    Pool,
    Prefetch,
    Prefix,
    Sequence,
    Step,
    Transfer,
    TransferEngine,
    __version__,
    devices,
    open_disk_store,
    open_store,
    packed_page_bytes,
    stack_stores,
)
from kvtier._errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    ResourceExhaustedError,
    UnavailableError,
)
from kvtier._model_config import read_model_config
from kvtier._records import (
    CacheEvent,
    CacheEvents,
    CacheStats,
    GroupKeys,
    GroupPages,
    GroupStats,
    Hit,
    LaneStats,
    LatencyHistogram,
    LayerGroup,
    Media,
    ModelIdentity,
    PageIndexStats,
    PlaneSpec,
    PoolRequest,
    PrivateServer,
    RequestScope,
    Reservation,
    StorageStats,
    StoreLevelStats,
    TierStats,
    TransferStats,
)

__all__ = [
    "CacheEvent",
    "CacheEvents",
    "CacheStats",
    "DeadlineExceededError",
    "DevicePool",
    "Error",
    "FailedPreconditionError",
    "GroupKeys",
    "GroupPages",
    "GroupStats",
    "Hit",
    "HostCache",
    "HostFetch",
    "HostPin",
    "HostPool",
    "InvalidArgumentError",
    "KvCache",
    "KvGeometry",
    "LaneStats",
    "LatencyHistogram",
    "LayerGroup",
    "Media",
    "ModelGeometry",
    "ModelIdentity",
    "OutOfRangeError",
    "PageHasher",
    "PageIndex",
    "PageIndexStats",
    "PageStore",
    "PlaneSpec",
    "Pool",
    "PoolRequest",
    "Prefetch",
    "Prefix",
    "PrivateServer",
    "RequestScope",
    "Reservation",
    "ResourceExhaustedError",
    "Sequence",
    "Step",
    "StorageStats",
    "StoreLevelStats",
    "TierStats",
    "Transfer",
    "TransferEngine",
    "TransferStats",
    "UnavailableError",
    "__version__",
    "cache_ops",
    "devices",
    "open_disk_store",
    "open_store",
    "packed_page_bytes",
    "read_model_config",
    "stack_stores",
]

# Tracebacks and pickles then give the names that stay.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
