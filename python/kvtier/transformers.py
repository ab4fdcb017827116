"""Prefix caching for Hugging Face `generate()`, across calls and, with a store, across restarts."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from kvtier import _models
from kvtier._core import (
    DevicePool,
    HostPool,
    KvCache,
    PageStore,
    Sequence,
    _read_bytes,
    reshape_and_cache_flash,
)
from kvtier._errors import FailedPreconditionError, InvalidArgumentError
from kvtier._records import CacheStats, ModelIdentity, RequestScope

__all__ = ["PrefixCache"]


class PrefixCache:
    """Keeps the KV of a model's prompts and replies, so that later prompts compute only the rest.

    `store` is a PageStore or a URL. Its pages are filed under a hash of the model's configuration
    and weights; give `weights_version` to save the time that this takes.

    It keeps the model and the store. Thread-safe. On a GPU it works on the current stream.
    """

    kv_cache: KvCache
    """The cache beneath, for `drain`, `clear`, `pin` and `set_weights_version`."""

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        device_bytes: int | str = 512 << 20,
        host_bytes: int | str = 1 << 30,
        store: PageStore | str | None = None,
        weights_version: str | None = None,
        page_size: int = 16,
    ) -> None:
        geometry, self._device = _models.probe(model, page_size)
        for name, size in (("device_bytes", device_bytes), ("host_bytes", host_bytes)):
            if _read_bytes(name, size) < geometry.page_bytes:
                raise InvalidArgumentError(f"{name} is {size}; a page takes {geometry.page_bytes}")
        # The hash is no weights version, since set_weights_version would replace it.
        hashed = weights_version is None and store is not None
        weights = _models.hash_weights(model) if hashed else model.name_or_path
        identity = ModelIdentity(
            model=f"{_models.describe(model)} {weights}", weights_version=weights_version or ""
        )

        device_pool = DevicePool(geometry, device=self._device, bytes=device_bytes)
        host_pool = HostPool(device_pool, bytes=host_bytes)
        self.kv_cache = KvCache(
            device_pool,
            host_pool,
            identity=identity,
            store=store,
            max_prefetch_pages=host_pool.pages,
        )
        self._model = model
        self._precision = _models.precision(model)
        self._page_size = page_size
        self._layers = [device_pool.layer(layer) for layer in range(geometry.layers)]
        # Held while matching, and from counting the available pages to taking them.
        self._lock = threading.Lock()

    def generate(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        scope: RequestScope | None = None,
        **arguments: Any,
    ) -> Any:
        """`model.generate` for one unpadded prompt [1, tokens], by greedy search or sampling."""
        _models.check_generate_arguments(self._model, arguments)
        if (precision := _models.precision(self._model)) != self._precision:
            raise InvalidArgumentError(
                f"model computes {precision}; the cache was made for it {self._precision}"
            )
        prompt = _tokens_of(input_ids)
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        elif attention_mask.shape != input_ids.shape or not attention_mask.all():
            raise InvalidArgumentError("attention_mask must be all ones, in the shape of input_ids")

        with self._request(prompt, scope) as (sequence, kv):
            arguments[_models.cache_keyword(self._model)] = kv
            output = self._model.generate(input_ids, attention_mask=attention_mask, **arguments)
            sequence.append(getattr(output, "sequences", output)[0, len(prompt) :].cpu())
            self._save(sequence, kv)
        return output

    def restore(
        self, input_ids: torch.Tensor, *, scope: RequestScope | None = None
    ) -> DynamicCache:
        """A copy of the KV that `generate` would start from."""
        with self._request(_tokens_of(input_ids), scope) as (_, kv):
            return kv

    def stats(self) -> CacheStats:
        return self.kv_cache.stats()

    def close(self) -> None:
        """Blocks until the store has been written to, and frees the memory."""
        try:
            with contextlib.suppress(FailedPreconditionError):  # closed before
                self.kv_cache.drain()
        finally:
            self._layers = []
            self.kv_cache.close()

    def __enter__(self) -> "PrefixCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _request(
        self, prompt: torch.Tensor, scope: RequestScope | None
    ) -> Iterator[tuple[Sequence, DynamicCache]]:
        with contextlib.ExitStack() as stack:
            fetch = stack.enter_context(self.kv_cache.start_prefetch(prompt, scope=scope))
            while not fetch.done():
                time.sleep(1e-4)  # `take` also matches, so it needs the lock
            with self._lock, fetch.take() as prefix:
                room = self.kv_cache.available_pages * self._page_size
                prefix.truncate(min(prefix.cached_tokens, prefix.hit.device_tokens + room))
                sequence = stack.enter_context(self.kv_cache.begin(prefix))
                kv = self._load(sequence)
            yield sequence, kv

    def _load(self, sequence: Sequence) -> DynamicCache:
        kv = DynamicCache(config=self._model.config)
        if sequence.cached_tokens == 0:
            return kv
        with self.kv_cache.prepare([(sequence, 0)]) as step:
            pages = torch.tensor(sequence.pages, device=self._device)
            for layer, planes in enumerate(self._layers):
                step.wait_layer(layer)
                # [pages, page_size, heads, size] to [1, heads, tokens, size]
                keys, values = (
                    plane[pages].flatten(0, 1).transpose(0, 1)[None] for plane in planes
                )
                kv.update(keys, values, layer)
            step.commit()
        return kv

    def _save(self, sequence: Sequence, kv: DynamicCache) -> None:
        """Caches the new whole pages, or as many as the device pool has room for."""
        start = sequence.computed_tokens
        whole_pages = (min(kv.get_seq_length(), sequence.known_tokens) - start) // self._page_size
        with self._lock:
            tokens = min(whole_pages, self.kv_cache.available_pages) * self._page_size
            if tokens <= 0:
                return
            with self.kv_cache.prepare([(sequence, tokens)]) as step:
                slots = torch.empty(tokens, dtype=torch.int64)
                step.fill_slots(slots)
                slots = slots.to(self._device)
                step.wait()
                for layer, planes in zip(kv.layers, self._layers, strict=True):
                    keys, values = (
                        states[0, :, start : start + tokens].transpose(0, 1)
                        for states in (layer.keys, layer.values)
                    )
                    reshape_and_cache_flash(keys, values, planes[0], planes[1], slots)
                step.commit()


def _tokens_of(input_ids: torch.Tensor) -> torch.Tensor:
    if not isinstance(input_ids, torch.Tensor):
        kind = type(input_ids).__name__
        raise InvalidArgumentError(f"input_ids is of type {kind}; it must be a tensor")
    one_prompt = input_ids.ndim == 2 and len(input_ids) == 1 and input_ids.numel() > 0
    if not one_prompt or input_ids.dtype not in (torch.int32, torch.int64):
        raise InvalidArgumentError(
            f"input_ids is {list(input_ids.shape)} of {input_ids.dtype}; "
            "it must be one prompt, [1, tokens] of integers"
        )
    return input_ids[0].cpu()
