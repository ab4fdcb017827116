"""Drop-ins for the cache functions of vLLM, Aphrodite and FlagGems.

On CUDA tensors they queue work on the current stream of the tensors' device, and can be captured in
a graph. Like PyTorch's own functions, they use the tensors until that work has run. On CPU tensors
they have finished when they return.

Tensors may have any strides, but the last dimension of a blocked K cache or an MLA cache is
contiguous, and for `copy_blocks` a block has gaps along at most two dimensions. The gathers and
`convert_fp8` take 8 bytes a row from PyTorch's allocator.

`kv_cache_dtype` is "auto", "float16", "bfloat16", "fp8", "fp8_e4m3" or "fp8_e5m2". An fp8 cache is
of that type or uint8. A scale is a float32 tensor with one value, or one for each head. A number
works too, and unless it is 1 costs one more launch.

A negative slot is padding. One past the end is skipped: the CPU raises OutOfRangeError at once, and
on CUDA `check_indices` raises it once the kernel has run.
"""

import typing as _typing

from kvtier import _errors
from kvtier._core import (
    check_indices,
    concat_and_cache_mla,
    convert_fp8,
    copy_blocks,
    cp_gather_cache,
    gather_and_maybe_dequant_cache,
    reshape_and_cache,
    reshape_and_cache_flash,
    swap_blocks,
)

__all__ = [
    "check_indices",
    "concat_and_cache_mla",
    "convert_fp8",
    "copy_blocks",
    "cp_gather_cache",
    "gather_and_maybe_dequant_cache",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]

# vLLM's other cache operators, and what to do without them.
_LACKING = {
    "concat_and_cache_mla_grouped": "call concat_and_cache_mla for each layer",
    "concat_and_cache_mla_rope_fused": "rotate first, and call concat_and_cache_mla",
    "concat_mla_q": "call torch.cat",
    "copy_blocks_mla": "call copy_blocks with no value_caches",
    "cp_gather_and_upconvert_fp8_kv_cache": "fp8_ds_mla caches need vLLM's own",
    "cp_gather_and_upconvert_nvfp4_kv_cache": "nvfp4_ds_mla caches need vLLM's own",
    "cp_gather_indexer_k_quant_cache": "an indexer's cache needs vLLM's own",
    "indexer_k_quant_and_cache": "an indexer's cache needs vLLM's own",
    "swap_blocks_batch": "call swap_blocks, or use a TransferEngine",
}


class _LackingError(_errors.InvalidArgumentError, AttributeError):
    """An AttributeError too, so that hasattr tells which operators there are."""


if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        if name in _LACKING:
            raise _LackingError(f"kvtier lacks vLLM's {name}; {_LACKING[name]}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
