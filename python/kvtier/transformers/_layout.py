"""The tensors in a Hugging Face cache object, and how to build such an object from them."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import PreTrainedConfig

from kvtier.transformers._model import Model

Path = tuple[Any, ...]
"""Attributes' names, keys and indices, from the cache object down."""

# Classes whose attributes are all that they remember, and which treat every length alike.
_KNOWN_CLASSES = {
    "DummyLayer",
    "DynamicCache",
    "DynamicCompressedLayer",
    "DynamicIndexedLayer",
    "DynamicLayer",
    "DynamicSlidingWindowCompressedLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
    "MiniMaxCache",
    "xLSTMCache",
}
_CONSTANTS = (bool, int, float, str, type, type(None), torch.dtype, torch.device, PreTrainedConfig)


def find(cache: Any, path: Path) -> Any:
    for step in path:
        cache = cache[step] if isinstance(cache, (dict, list, tuple)) else getattr(cache, step)
    return cache


@dataclass(frozen=True)
class Part:
    """One tensor of the cache: rows along `axis`, or a recurrent state."""

    path: Path
    kind: Literal["full", "window", "recurrent"]
    shape: tuple[int, ...]
    """Of one row, or of the state."""
    dtype: torch.dtype
    device: torch.device
    axis: int = 0
    window: int = 0
    row_tokens: int = 1
    """More than 1 where sparse attention compresses several tokens into a row."""

    @property
    def layer(self) -> int:
        return next((step for step in self.path if isinstance(step, int)), 0)

    def first_token(self, tokens: int) -> int:
        """The oldest that a cache of `tokens` tokens has a row for."""
        return max(tokens - self.window + 1, 0) if self.window else 0

    def read(self, cache: Any) -> torch.Tensor:
        """With the rows along the first axis."""
        return find(cache, self.path).movedim(self.axis, 0)


class Layout:
    """Learnt by comparing two caches that hold a few tokens, since models name things freely."""

    def __init__(self, model: Model, samples: Mapping[int, Any], row_tokens: Mapping[Path, int]):
        """`samples` has the two caches by their tokens, and `row_tokens` the compressed parts."""
        (short, cache), (long, longer_cache) = samples.items()
        leaves, longer_leaves = (dict(_leaves(model, each)) for each in (cache, longer_cache))
        if leaves.keys() != longer_leaves.keys():
            raise model.refusal("has a cache whose structure changes as it grows")
        self.parts: list[Part] = []
        self._counters: list[Path] = []
        for path, one in leaves.items():
            other = longer_leaves[path]
            if isinstance(one, torch.Tensor) and (one.is_floating_point() or one.numel() > 1):
                lengths = (short, long)
                self.parts.append(_describe(model, cache, path, one, other, lengths, row_tokens))
            elif (one, other) == (short, long):
                self._counters.append(path)
            elif one != other:
                raise model.refusal(f"has a cache whose {_spell(path)} is of an unknown kind")
        self.states = [part for part in self.parts if part.kind == "recurrent"]
        self.windows = [part for part in self.parts if part.kind == "window"]
        self._configs = {id(v): v for v in leaves.values() if isinstance(v, PreTrainedConfig)}
        self._template = self._copy(cache, {part: torch.empty(0) for part in self.parts})

    def build(self, tokens: int, tensors: Mapping[Part, torch.Tensor]) -> Any:
        """A cache of `tokens` tokens that owns `tensors`, which are as `Part.read` gives them."""
        cache = self._copy(
            self._template,
            {part: tensor.movedim(0, part.axis).contiguous() for part, tensor in tensors.items()},
        )
        for path in self._counters:
            if isinstance(counter := find(cache, path), torch.Tensor):
                counter.fill_(tokens)
            else:
                setattr(find(cache, path[:-1]), path[-1], tokens)
        return cache

    def _copy(self, cache: Any, tensors: Mapping[Part, torch.Tensor]) -> Any:
        replacements = {id(find(cache, part.path)): tensor for part, tensor in tensors.items()}
        return copy.deepcopy(cache, {**self._configs, **replacements})


def _spell(path: Path) -> str:
    return ".".join(map(str, path))


def _leaves(model: Model, value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, (torch.Tensor, *_CONSTANTS)):
        yield path, value
        return
    if isinstance(value, (list, tuple)):
        children = dict(enumerate(value))
    elif isinstance(value, dict):
        children = value
    elif type(value).__name__ in _KNOWN_CLASSES:
        children = vars(value)
    else:
        place = f" in {_spell(path)}" if path else ""
        raise model.refusal(f"has a cache of an unknown kind{place}, {type(value).__name__}")
    for step, child in children.items():
        yield from _leaves(model, child, (*path, step))


def _describe(
    model: Model,
    cache: Any,
    path: Path,
    one: torch.Tensor,
    other: torch.Tensor,
    lengths: tuple[int, int],
    row_tokens: Mapping[Path, int],
) -> Part:
    def rows(kind: Literal["full", "window"], axis: int, **fields: int) -> Part:
        shape = (*one.shape[:axis], *one.shape[axis + 1 :])
        return Part(path, kind, shape, one.dtype, one.device, axis, **fields)

    if path in row_tokens:
        return rows("full", 1, row_tokens=row_tokens[path])
    window = getattr(find(cache, path[:-1]), "sliding_window", None)
    if window is not None and path[-1] in ("keys", "values"):
        return rows("window", 2, window=window)
    if one.shape == other.shape:
        return Part(path, "recurrent", tuple(one.shape), one.dtype, one.device)
    sizes = dict(enumerate(zip(one.shape, other.shape, strict=True)))
    growing = [axis for axis, (before, after) in sizes.items() if before != after]
    if len(growing) != 1 or sizes[growing[0]] != lengths:
        raise model.refusal(f"keeps neither a state nor a row for each token in {_spell(path)}")
    return rows("full", growing[0])
