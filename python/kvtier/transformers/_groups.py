"""A cache object's parts as layer groups, and the copies between the parts and their pages."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch

from kvtier._core import (
    DevicePool,
    HostPool,
    KvGeometry,
    ModelGeometry,
    Sequence,
    Step,
    _read_bytes,
)
from kvtier._errors import InvalidArgumentError
from kvtier._records import LayerGroup, PlaneSpec
from kvtier.transformers._layout import Layout, Part

_PAGE_SIZE = 16


class Groups:
    """A group, with its pools, for the parts of each kind and window."""

    def __init__(
        self, layout: Layout, page_size: int | None, device_bytes: int | str, host_bytes: int | str
    ) -> None:
        compression = math.lcm(*(part.row_tokens for part in layout.parts))
        self.page_size = math.lcm(_PAGE_SIZE, compression) if page_size is None else page_size
        if self.page_size % compression:
            raise InvalidArgumentError(
                f"page_size is {page_size}; it must be a multiple of {compression}, "
                "the tokens that the model compresses together"
            )
        # Such as the rotary part of an MLA model that has none.
        self._empty = [part for part in layout.parts if 0 in part.shape]
        members: dict[tuple[str, int], list[Part]] = {}
        for part in sorted(layout.parts, key=lambda part: part.layer):
            if part not in self._empty:
                members.setdefault((part.kind, part.window), []).append(part)
        self._parts = [members[key] for key in sorted(members)]
        self.geometry = ModelGeometry([self._group_of(parts) for parts in self._parts])
        least = sum(group.geometry.page_bytes for group in self.geometry.groups)
        for name, size in (("device_bytes", device_bytes), ("host_bytes", host_bytes)):
            if _read_bytes(name, size) < least:
                raise InvalidArgumentError(f"{name} is {size}; a page takes {least}")

        self._device = layout.parts[0].device
        self.pools: list[tuple[DevicePool, HostPool]] = []
        self._planes: dict[Part, torch.Tensor] = {}
        sizes = self.geometry.split(device_bytes=device_bytes, host_bytes=host_bytes)
        for group, parts, pages in zip(self.geometry.groups, self._parts, sizes, strict=True):
            pool = DevicePool(group.geometry, device=self._device, pages=pages.device)
            self.pools.append((pool, HostPool(pool, pages=pages.host)))
            with torch.inference_mode(False):  # or they could be written only in that mode
                planes = (p for layer in range(group.geometry.layers) for p in pool.layer(layer))
                for part, plane in zip(parts, planes, strict=True):
                    shape = self._page_shape(part)
                    self._planes[part] = plane.flatten(1).view(part.dtype).unflatten(1, shape)

    def of_kind(self, kind: str) -> list[int]:
        return [group for group, parts in enumerate(self._parts) if parts[0].kind == kind]

    def read(self, step: Step, sequence: Sequence) -> dict[Part, torch.Tensor]:
        """Copies of the sequence's hit, which `step` loads."""
        tensors: dict[Part, torch.Tensor] = {}
        tokens = sequence.cached_tokens
        for part in self._empty:
            rows = () if part.kind == "recurrent" else (tokens - part.first_token(tokens),)
            tensors[part] = torch.empty(*rows, *part.shape, dtype=part.dtype, device=part.device)
        step.wait()
        for group, parts in enumerate(self._parts):
            if parts[0].kind == "recurrent":
                source, _ = _state_pages(step, group)
                tensors |= {part: self._planes[part][source].clone() for part in parts}
                continue
            first = parts[0].first_token(tokens)
            pages = self._pages(step, group)[first // self.page_size :]
            for part in parts:
                tensors[part] = self._planes[part][pages].flatten(0, 1)[first % self.page_size :]
        return tensors

    def write(
        self,
        step: Step,
        start: int,
        rows: Callable[[Part, int, int], torch.Tensor],
        states: Mapping[Part, torch.Tensor],
    ) -> None:
        """Fills the pages that hold the step's tokens, which begin at `start`, as whole pages."""
        first, end = start // self.page_size, -(-(start + step.tokens) // self.page_size)
        step.wait()
        for group, parts in enumerate(self._parts):
            if parts[0].kind == "recurrent":
                _, target = _state_pages(step, group)
                for part in parts if states else ():
                    self._planes[part][target] = states[part]
                continue
            pages = self._pages(step, group)[first:end]
            for part in parts:
                new = rows(part, first * self.page_size, end * self.page_size)
                self._planes[part][pages] = new.unflatten(0, (end - first, -1))

    def close(self) -> None:
        self._planes = {}
        self.pools = []

    def _pages(self, step: Step, group: int) -> torch.Tensor:
        table = torch.empty(1, step.max_pages, dtype=torch.int32, device="cpu")
        step.fill_page_tables(table, group=group)
        return table[0].to(self._device, torch.int64)

    def _page_shape(self, part: Part) -> tuple[int, ...]:
        if part.kind == "recurrent":
            return part.shape
        return (self.page_size // part.row_tokens, *part.shape)

    def _group_of(self, parts: list[Part]) -> LayerGroup:
        layers = sorted({part.layer for part in parts})
        geometry = _as_mha(parts, self.page_size) or KvGeometry.from_planes(
            self._plane_specs(parts, layers),
            dtype=min((part.dtype for part in parts), key=lambda dtype: dtype.itemsize),
            page_size=self.page_size,
        )
        kind, window = parts[0].kind, parts[0].window
        return LayerGroup(geometry=geometry, kind=kind, window=window, layers=layers)

    def _plane_specs(self, parts: list[Part], layers: list[int]) -> Iterator[PlaneSpec]:
        for part in parts:
            yield PlaneSpec(
                layer=layers.index(part.layer),
                page_bytes=math.prod(self._page_shape(part)) * part.dtype.itemsize,
                token_rows=part.kind != "recurrent" and part.row_tokens == 1,
            )


def _as_mha(parts: list[Part], page_size: int) -> KvGeometry | None:
    """For layers of one shape with only K and V. Stored pages' keys depend on this description."""
    layers = len(parts) // 2
    if [part.path[-1] for part in parts] != ["keys", "values"] * layers:
        return None
    keys, values = parts[:2]
    alike = [(keys.shape, keys.dtype), (values.shape, keys.dtype)] * layers
    same_heads = keys.shape[:-1] == values.shape[:-1]
    if not same_heads or [(part.shape, part.dtype) for part in parts] != alike:
        return None
    return KvGeometry.mha(
        layers=layers,
        kv_heads=math.prod(keys.shape[:-1]),
        head_dim=keys.shape[-1],
        value_head_dim=values.shape[-1],
        dtype=keys.dtype,
        page_size=page_size,
    )


def _state_pages(step: Step, group: int) -> tuple[int, int]:
    pages = torch.empty(2, 1, dtype=torch.int32, device="cpu")
    step.fill_states(pages[0], pages[1], group=group)
    return int(pages[0]), int(pages[1])
