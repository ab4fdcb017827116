"""Digests of a model's tensors, and a quick way to see which have changed."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvtier._errors import InvalidArgumentError

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_SAMPLES = 8


def registered(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def packed(model: torch.nn.Module) -> dict[str, Any]:
    """The weights of PyTorch's own quantised modules, which only their checkpoints show."""
    return {
        f"{name}.{key}": value
        for name, module in model.named_modules()
        if type(module).__module__.startswith("torch.ao.")
        for key, value in module.state_dict().items()
    }


def digest_of(model: torch.nn.Module, values: Mapping[str, Any]) -> str:
    """Of tensors by their names in `model`. Stored pages' keys depend on this derivation."""
    digest = hashlib.sha256()
    for name, value in values.items():
        try:
            for label, plain in _flatten(name, _fetch(model, name, value)):
                if isinstance(plain, torch.Tensor):
                    digest.update(f"{label} {plain.dtype} {list(plain.shape)}".encode())
                    dense = plain.detach().cpu().to_dense().contiguous()
                    digest.update(dense.flatten().view(torch.uint8).numpy())
                else:
                    digest.update(f"{label} {plain!r}".encode())
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            raise InvalidArgumentError(
                f"the model's {name} cannot be hashed ({error}); "
                "name the weights with weights_version"
            ) from error
    return digest.hexdigest()


def stamps_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[Any]]:
    """For each tensor, a value that changes when it is replaced or written to.

    PyTorch does not count writes through `.data`, which is how adapters are merged and swapped, so
    a few elements are read too.
    """
    stamps: dict[str, list[Any]] = {name: [] for name in tensors}
    samples: dict[Any, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, tensor in tensors.items():
        for _, plain in _flatten(name, tensor, dequantise=False):
            if (
                not isinstance(plain, torch.Tensor)
                or plain.is_meta
                or plain.layout != torch.strided
            ):
                continue
            stamps[name] += [plain.data_ptr(), plain.is_inference() or plain._version]
            if plain.numel() and plain.ndim and plain.is_contiguous() and not plain.is_quantized:
                bits = plain.view(_INTEGERS[plain.element_size()])
                stride = (plain.numel() - 1) // (_SAMPLES - 1)
                samples[bits.dtype, bits.device].append(
                    (name, bits.as_strided([_SAMPLES], [stride]))
                )
    for alike in samples.values():
        names, views = zip(*alike, strict=True)
        for name, sample in zip(names, torch.stack(views).tolist(), strict=True):
            stamps[name].append(sample)
    return stamps


def _fetch(model: torch.nn.Module, name: str, value: Any) -> Any:
    """The value itself, or what accelerate has offloaded in its place."""
    if not isinstance(value, torch.Tensor) or not value.is_meta:
        return value
    owner, _, attribute = name.rpartition(".")
    return model.get_submodule(owner)._hf_hook.weights_map[attribute]


def _flatten(name: str, value: Any, dequantise: bool = True) -> Iterator[tuple[str, Any]]:
    """The plain tensors and the settings that a quantised or sharded tensor is made of."""
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _flatten(f"{name}.{index}", item, dequantise)
    elif hasattr(value, "__tensor_flatten__"):
        inner_names, settings = value.__tensor_flatten__()
        yield name, (type(value).__name__, settings)
        for inner in inner_names:
            yield from _flatten(f"{name}.{inner}", getattr(value, inner), dequantise)
    elif dequantise and isinstance(value, torch.Tensor) and value.is_quantized:
        yield name, value.dequantize()
    else:
        yield name, value
