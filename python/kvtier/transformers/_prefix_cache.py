"""PrefixCache, which decides for each call whether to use the cache."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from kvtier._core import KvCache, PageStore
from kvtier._errors import FailedPreconditionError, InvalidArgumentError
from kvtier._records import CacheStats, RequestScope
from kvtier.transformers import _arguments
from kvtier.transformers._generation import Generation
from kvtier.transformers._groups import Groups
from kvtier.transformers._hooks import AfterPrompt, AlteredError, Hooks
from kvtier.transformers._identity import Identity
from kvtier.transformers._model import Model
from kvtier.transformers._pages import Pages
from kvtier.transformers._probe import probe

# The most tokens after a state that are computed one by one, for models that need that.
_MAX_SINGLE_PASSES = 256

_logger = logging.getLogger("kvtier")


class PrefixCache:
    """Keeps the KV of a model's prompts and replies, so that later prompts compute only the rest.

    `device_bytes` and `host_bytes` size the pools. Of a request that exceeds the device's, the part
    that fits is cached: by default 4,096 tokens of Mistral 7B in 16 bits. Hits go past a window
    once the pools hold it and two pages more. A size too small for a recurrent state is refused.
    The model computes on a copy of the KV, which takes memory besides the pools, and keeps the new
    tokens that have left a window until the call ends.

    `store` is a PageStore or a URL. Its pages are filed under a hash of the model's configuration
    and weights; give `weights_version` to save the time that this takes. A page has 16 tokens by
    default, or more if the model compresses more together.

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
        page_size: int | None = None,
    ) -> None:
        self._model = Model(model)
        self._precision = self._model.precision
        self._layout, self._by_token = probe(self._model)
        self._identity = Identity(self._model, weights_version, has_store=store is not None)
        self._hooks = Hooks(self._model)
        self._groups = Groups(self._layout, page_size, device_bytes, host_bytes)
        self._pages = Pages(self._layout, self._groups)
        self._warned: set[str] = set()
        self.kv_cache = _VersionedCache(
            self._groups.geometry,
            self._groups.pools,
            identity=self._identity.initial,
            store=store,
            max_prefetch_pages=max(host.pages for _, host in self._groups.pools),
        )
        self.kv_cache.on_new_version = self._identity.note_new_weights_version

    def generate(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        scope: RequestScope | None = None,
        **arguments: Any,
    ) -> Any:
        """`model.generate` for one unpadded prompt [1, tokens], by greedy search or sampling.

        A call whose result a hit would change runs uncached, and the cause is logged once.
        `scope=RequestScope(salt=tenant)` keeps tenants apart.
        """
        self._check_model()
        _arguments.check(self._model, arguments)
        prompt = _arguments.tokens_of(input_ids)
        if attention_mask is not None:
            if attention_mask.shape != input_ids.shape or not attention_mask.all():
                raise InvalidArgumentError(
                    "attention_mask must be all ones, in the shape of input_ids"
                )
            arguments["attention_mask"] = attention_mask

        cause = self._why_uncached(prompt, arguments)
        if cause is None:
            try:
                return self._generate(input_ids, prompt, scope, arguments)
            except AlteredError as error:
                cause = str(error)
                if arguments.get("streamer") is not None:
                    arguments["streamer"] = AfterPrompt(arguments["streamer"])
        self._warn(cause)
        return self._model.outer.generate(input_ids, **arguments)

    def restore(self, input_ids: torch.Tensor, *, scope: RequestScope | None = None) -> Any:
        """A copy of the cache object that `generate` would start from, as a rule a DynamicCache."""
        prompt = _arguments.tokens_of(input_ids)
        if self._why_uncached(prompt, {"attention_mask": torch.ones_like(input_ids)}) is None:
            scope = _with_changes(scope, self._identity.changes())
            with self._pages.request(
                self.kv_cache, prompt, scope, self._least_hit(prompt)
            ) as found:
                if found[1] is not None:
                    return found[1]
        return self._model.new_cache()

    def stats(self) -> CacheStats:
        """Each tier's use now, and totals since the cache was made."""
        return self.kv_cache.stats()

    def close(self) -> None:
        """Blocks until the store has been written to, and frees the memory."""
        try:
            with contextlib.suppress(FailedPreconditionError):  # closed before
                self.kv_cache.drain()
        finally:
            self._groups.close()
            self.kv_cache.close()

    def __enter__(self) -> "PrefixCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_model(self) -> None:
        self._model.check_mode()
        if (precision := self._model.precision) != self._precision:
            raise InvalidArgumentError(
                f"model computes {precision}; the cache was made for it {self._precision}"
            )

    def _why_uncached(self, prompt: torch.Tensor, arguments: Mapping[str, Any]) -> str | None:
        model = self._model
        if _arguments.asks_for_every_token(model, arguments):
            return "output_hidden_states and output_attentions cover the whole prompt"
        if "attention_mask" not in arguments and _arguments.has_padding(model, arguments, prompt):
            return "the prompt has padding tokens and no attention_mask"
        if not model.keeps_cache_for(len(prompt)):
            return "the prompt is longer than original_max_position_embeddings"
        if self._identity.config_changed():
            return "model.config has changed since the cache was made"
        return self._hooks.why_uncached()

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            _logger.warning("generate() runs uncached: %s", cause)

    def _least_hit(self, prompt: torch.Tensor) -> int:
        return len(prompt) - _MAX_SINGLE_PASSES if self._by_token else 0

    def _generate(
        self,
        input_ids: torch.Tensor,
        prompt: torch.Tensor,
        scope: RequestScope | None,
        arguments: Mapping[str, Any],
    ) -> Any:
        changes, least_hit = self._identity.changes(), self._least_hit(prompt)
        scope = _with_changes(scope, changes)
        with self._pages.request(self.kv_cache, prompt, scope, least_hit) as (sequence, restored):
            generation = Generation(
                self._model,
                self._layout,
                restored,
                sequence.computed_tokens,
                stops=[stop for stop in self._pages.stops(sequence) if stop >= least_hit],
                page_size=self._groups.page_size,
                by_token=self._by_token,
            )
            with self._hooks.watching() as watched:
                if watched and restored is not None:
                    arguments = self._hooks.stopping_if_altered(arguments, len(prompt))
                output = generation.run(input_ids, arguments)

            tokens = getattr(output, "sequences", output)[0].cpu()
            computed = len(tokens) - 1
            if computed - sequence.computed_tokens < self._groups.page_size:
                return output
            if cause := self._hooks.why_uncached():
                self._warn(cause)
            elif generation.has_rows_for(computed) and self._identity.changes() == changes:
                sequence.append(tokens[len(prompt) :])
                self._pages.save(self.kv_cache, sequence, generation, computed)
        return output


class _VersionedCache(KvCache):
    on_new_version: Callable[[], None]

    def set_weights_version(self, version: str | bytes) -> None:
        super().set_weights_version(version)
        self.on_new_version()


def _with_changes(scope: RequestScope | None, changes: bytes) -> RequestScope | None:
    if not changes:
        return scope
    scope = scope or RequestScope()
    adapter = scope.adapter.encode() if isinstance(scope.adapter, str) else scope.adapter
    return dataclasses.replace(scope, adapter=changes + adapter)
