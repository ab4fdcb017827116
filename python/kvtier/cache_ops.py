"""Drop-ins for the cache functions of vLLM, Aphrodite and FlagGems.

On CUDA tensors they queue work on the current stream of the tensors' device, and can be captured in
a graph. On CPU tensors they have finished when they return.
"""

from kvtier._core import (
    check_indices,
    concat_and_cache_mla,
    copy_blocks,
    reshape_and_cache,
    reshape_and_cache_flash,
)

__all__ = [
    "check_indices",
    "concat_and_cache_mla",
    "copy_blocks",
    "reshape_and_cache",
    "reshape_and_cache_flash",
]
