"""The copies between SGLang's device and host KV buffers. It needs PyTorch, but not SGLang."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

import kvtier

# The dimension of a host buffer that counts layers. The others are [slots, *row], or in
# page_first_direct [pages, page_size, *row].
LAYER_DIMENSION = {"layer_first": 0, "page_first": 1, "page_first_direct": 1}
# The engine uploads lists in host memory with each layer's call, 8 bytes a page, and blocks once
# 4 MiB are pending. SGLang has up to three loads pending, so each may take this many pages times
# layers. Shorter lists stay on the host, where they allow DMA.
_MAX_HOST_LIST_ENTRIES = 128 * 1024


class SlotCopier:
    """Moves token slots between buffers that it borrows.

    `device` and `host` have one entry for each part of a layer: K and V, or the MLA latent. An
    entry of `device` holds a tensor [slots, *row] for each layer, and an entry of `host` is one
    tensor in `layout`. Buffers that do not fit are refused with InvalidArgumentError. The last
    `draft_layers` layers are a draft model's.

    A copy runs behind what the current stream holds, and the stream then waits for it, as for a
    kernel: an event recorded next covers the copy. On the CPU it has ended when the call returns.
    """

    def __init__(
        self,
        device: Sequence[Sequence[torch.Tensor]],
        host: Sequence[torch.Tensor],
        layout: str,
        page_size: int,
        draft_layers: int = 0,
    ) -> None:
        planes = _pair_planes(device, host, layout)
        # SGLang asks for a draft's layers beside the model's first, so they arrive before those.
        layers = planes[-1][0] + 1
        self._places = {layer: (layer + draft_layers) % layers for layer in range(layers)}
        planes = [(self._places[layer], rows, host_rows) for layer, rows, host_rows in planes]
        planes.sort(key=lambda plane: plane[0])
        specs = [
            kvtier.PlaneSpec(layer=layer, page_bytes=page_size * rows[:1].nbytes, token_rows=True)
            for layer, rows, _ in planes
        ]
        # Planes with no role move as bytes, whatever the geometry's dtype.
        geometry = kvtier.KvGeometry.from_planes(specs, dtype="float16", page_size=page_size)
        # A draft model's layers may have more slots than the target's.
        slots = min(len(rows) for _, rows, _ in planes)
        device_pool = kvtier.DevicePool.borrow(geometry, [rows[:slots] for _, rows, _ in planes])
        host_pool = kvtier.HostPool.borrow(device_pool, [rows for _, _, rows in planes])
        self._engine = kvtier.TransferEngine(device_pool, host_pool)
        self._device = planes[0][1].device
        self._host_slots = host_pool.pages * page_size
        self._device_slots = device_pool.pages * page_size
        self._longest_host_list = _MAX_HOST_LIST_ENTRIES // geometry.layers * page_size
        # The last load's lists, as they were given and as the engine gets them.
        self._given: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None)
        self._prepared: list[torch.Tensor] = []
        # Within loading_all_layers, the lists that it has seen and the load of each pair.
        self._loads: list[tuple[torch.Tensor, torch.Tensor, kvtier.Transfer]] | None = None

    def backup(self, host: torch.Tensor, device: torch.Tensor) -> None:
        """Copies all layers of the slots `device` to the slots `host`."""
        self._assert_in_range(host, device)
        self._engine.backup(device.contiguous(), host.contiguous(), unit="slots").wait()

    def load(self, host: torch.Tensor, device: torch.Tensor, layer: int) -> None:
        """Copies one layer of the slots `host` to the slots `device`."""
        # The engine refuses a layer that it lacks.
        place = self._places.get(layer, layer)
        if self._loads is not None:
            self._load_once(self._loads, host, device).wait_layer(place)
            return
        # The layers of one load come with the same two tensors.
        if layer == 0 or host is not self._given[0] or device is not self._given[1]:
            prepared = [self._prepare_for_layers(slots) for slots in (host, device)]
            self._assert_in_range(*prepared)
            self._given, self._prepared = (host, device), prepared
        host, device = self._prepared
        self._engine.load(host, device, unit="slots", layers=range(place, place + 1)).wait()

    @contextlib.contextmanager
    def loading_all_layers(self) -> Iterator[None]:
        """In this, the first `load` of two lists queues all layers, and each waits for its own.

        That checks and plans the lists once, and lets the engine move several layers in one copy.
        """
        self._loads = []
        try:
            yield
        finally:
            self._loads = None

    def close(self) -> None:
        """Waits for the copies, after which the host buffers may be unregistered."""
        self._engine.close()

    def _load_once(
        self,
        loads: list[tuple[torch.Tensor, torch.Tensor, kvtier.Transfer]],
        host: torch.Tensor,
        device: torch.Tensor,
    ) -> kvtier.Transfer:
        for known_host, known_device, load in loads:
            if known_host is host and known_device is device:
                return load
        self._assert_in_range(host, device)
        load = self._engine.load(host.contiguous(), device.contiguous(), unit="slots")
        loads.append((host, device, load))
        return load

    def _prepare_for_layers(self, slots: torch.Tensor) -> torch.Tensor:
        slots = slots.contiguous()
        if slots.device != self._device and len(slots) > self._longest_host_list:
            # The copy is ours alone, so the caller may reuse its list while the upload is pending.
            pinned = torch.empty_like(slots, pin_memory=True).copy_(slots)
            return pinned.to(self._device, non_blocking=True)
        return slots

    def _assert_in_range(self, host: torch.Tensor, device: torch.Tensor) -> None:
        # The engine refuses a bad list in host memory at once. In a list on the GPU it skips a bad
        # index and reports it later, when SGLang's event has already vouched for the KV. A failed
        # assertion on the stream makes that event raise instead, and nothing waits for one that
        # holds.
        for name, slots, limit in (
            ("host", host, self._host_slots),
            ("device", device, self._device_slots),
        ):
            if slots.device == self._device:
                in_range = (slots.clamp(0, limit - 1) == slots).all()
                torch._assert_async(in_range, f"kvtier: a {name} slot is not from 0 to {limit - 1}")


def _pair_planes(
    device: Sequence[Sequence[torch.Tensor]], host: Sequence[torch.Tensor], layout: str
) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
    """The layer, device rows and host rows of each plane, in a geometry's order."""
    if layout not in LAYER_DIMENSION:
        known = ", ".join(LAYER_DIMENSION)
        raise kvtier.InvalidArgumentError(f"the layout is {layout}; it must be one of {known}")
    planes = []
    for device_layers, buffer in zip(device, host, strict=True):
        host_layers = buffer.unbind(LAYER_DIMENSION[layout])
        if not 0 < len(device_layers) == len(host_layers):
            raise kvtier.InvalidArgumentError(
                f"the device has {len(device_layers)} layers and the host {len(host_layers)}"
            )
        for layer, (rows, host_rows) in enumerate(zip(device_layers, host_layers, strict=True)):
            host_row = host_rows.shape[2 if layout == "page_first_direct" else 1 :]
            if len(rows) == 0 or (rows.shape[1:], rows.dtype) != (host_row, host_rows.dtype):
                raise kvtier.InvalidArgumentError(
                    f"layer {layer} is {list(rows.shape)} of {rows.dtype} on the device; "
                    f"it must have slots of {list(host_row)} of {host_rows.dtype}, as the host has"
                )
            planes.append((layer, rows, host_rows))
    return sorted(planes, key=lambda plane: plane[0])
