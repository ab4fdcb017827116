"""One call of generate() that starts from a hit, and what it leaves to be cached."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList

from kvtier.transformers._arguments import setting
from kvtier.transformers._layout import Layout, Part
from kvtier.transformers._model import Model


class Generation:
    """A cache object forgets what leaves a window, and every state but the last. This keeps them.

    `cache` holds the first `hit` tokens, or is None. The states are kept as they are after each of
    `stops`, which lie within the prompt, and at the last multiple of `page_size` that follows.
    With `by_token`, each token that follows a state gets a pass of its own.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        cache: Any = None,
        hit: int = 0,
        *,
        stops: Sequence[int] = (),
        page_size: int = 1,
        by_token: bool = False,
    ) -> None:
        self._model = model
        self._layout = layout
        self._cache: Any = model.new_cache() if cache is None else cache
        self._hit = hit
        self._stops = stops
        self._page_size = page_size
        self._by_token = by_token
        self._window_rows: dict[Part, list[torch.Tensor]] = {part: [] for part in layout.windows}
        self._snapshots: dict[int, dict[Part, torch.Tensor]] = {}

    def run(self, input_ids: torch.Tensor, arguments: Mapping[str, Any]) -> Any:
        arguments = {**arguments, "attention_mask": torch.ones_like(input_ids)}
        if setting(self._model, arguments, "cache_implementation") is not None:
            arguments["cache_implementation"] = None
        with contextlib.ExitStack() as stack:
            if self._window_rows:
                stack.enter_context(self._recording_windows())
            if self._layout.states:
                stack.enter_context(self._prefilling_in_pieces())
                given = arguments.get("logits_processor") or ()
                arguments["logits_processor"] = LogitsProcessorList([*given, self._after_pass])
            else:
                arguments[self._model.cache_keyword] = self._cache
            return self._model.outer.generate(input_ids, **arguments)

    @property
    def snapshots(self) -> Mapping[int, Mapping[Part, torch.Tensor]]:
        """The states by the tokens that went into them, ascending."""
        return self._snapshots

    def rows(self, part: Part, start: int, end: int) -> torch.Tensor:
        """The rows of tokens that follow the hit."""
        if part.kind == "full":
            return part.read(self._cache)[start // part.row_tokens : -(-end // part.row_tokens)]
        pieces = self._window_rows[part]
        if len(pieces) > 1:
            pieces[:] = [torch.cat(pieces)]
        return pieces[0][start - self._hit : end - self._hit]

    def has_rows_for(self, tokens: int) -> bool:
        """False if the cache was dropped or cut on the way."""
        return all(
            len(part.read(self._cache)) == tokens
            if part.kind == "full"
            else sum(map(len, self._window_rows[part])) == tokens - self._hit
            for part in self._layout.parts
            if part.kind != "recurrent" and part.row_tokens == 1
        )

    @contextlib.contextmanager
    def _recording_windows(self) -> Iterator[None]:
        update = self._cache.update
        recorded = {part.path[1:]: rows for part, rows in self._window_rows.items()}

        def record(keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            for name, tensor in (("keys", keys), ("values", values)):
                if (layer_idx, name) in recorded:
                    recorded[layer_idx, name].append(tensor.movedim(2, 0).clone())
            return update(keys, values, layer_idx, *args, **kwargs)

        self._cache.update = record
        try:
            yield
        finally:
            del self._cache.update

    @contextlib.contextmanager
    def _prefilling_in_pieces(self) -> Iterator[None]:
        """Takes over generate()'s first pass. It cannot be told how long a state is, nor to pause.

        The hooks end with that pass, since generate() may compile the later ones.
        """
        inner, thread = self._model.inner, threading.get_ident()
        with contextlib.ExitStack() as hooks:

            def keep_cache(module: Any, args: Any, output: Any) -> None:
                if threading.get_ident() == thread:
                    hooks.close()
                    self._cache = output[self._model.cache_keyword]

            # Another thread may call this while it is being removed, and then without `inputs`.
            def take_over(module: Any, args: Any, inputs: Any = None) -> Any:
                if threading.get_ident() != thread:
                    return None
                hooks.close()
                last_piece = self._prefill(inputs)
                hooks.enter_context(inner.register_forward_hook(keep_cache))
                return args, last_piece

            hooks.enter_context(
                inner.register_forward_pre_hook(take_over, prepend=True, with_kwargs=True)
            )
            yield

    def _prefill(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Computes the prompt up to its last piece, and returns that piece's inputs."""
        start, tokens = self._hit, inputs["input_ids"].shape[1]
        ends = list(self._stops)
        if self._by_token and (start or ends):
            ends = list(range(start + 1 if start else ends[0], tokens))
        for end in ends:
            output = self._model.inner(**self._piece(inputs, start, end))
            self._cache = output[self._model.cache_keyword]
            if end in self._stops:
                self._take_snapshot(end)
            start = end
        return self._piece(inputs, start, tokens)

    def _piece(self, inputs: Mapping[str, Any], start: int, end: int) -> dict[str, Any]:
        piece = {**inputs, self._model.cache_keyword: self._cache, "attention_mask": None}
        for name in ("input_ids", "position_ids"):
            if inputs.get(name) is not None:
                piece[name] = inputs[name][..., start:end]
        return piece

    def _after_pass(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if (tokens := input_ids.shape[1]) % self._page_size == 0:
            self._snapshots = {
                at: kept for at, kept in self._snapshots.items() if at in self._stops
            }
            self._take_snapshot(tokens)
        return scores

    def _take_snapshot(self, tokens: int) -> None:
        states = self._layout.states
        self._snapshots[tokens] = {part: part.read(self._cache).clone() for part in states}
