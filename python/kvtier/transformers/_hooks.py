"""Tells a user's forward hooks that change the model's values from those that only look."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules import module as torch_modules
from torch.utils._pytree import tree_leaves
from transformers import Cache, LogitsProcessorList

from kvtier.transformers._model import Model


class AlteredError(Exception):
    """A call that began from a hit must start again without it."""


class AfterPrompt:
    """For a call that starts again: its streamer has been given the prompt already."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._skipped = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._skipped:
            self._streamer.put(tokens)
        self._skipped = True

    def end(self) -> None:
        self._streamer.end()


class Hooks:
    """No key can describe what a hook does, so while one changes values, calls go uncached.

    Thread-safe.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._altering: set[frozenset[int]] = set()

    def why_uncached(self) -> str | None:
        if torch_modules._global_forward_pre_hooks or torch_modules._global_forward_hooks:
            return "a global forward hook may change the model's values"
        for module, ids in self._find().items() if self._altering else ():
            if ids in self._altering:
                return f"a forward hook changes the values of a {type(module).__name__}"
        return None

    @contextlib.contextmanager
    def watching(self) -> Iterator[bool]:
        """Compares the values before and after each module's hooks. Yields whether any has one."""
        found = self._find()
        thread = threading.get_ident()
        before: list[tuple[Any, Any]] = []

        def remember(module: torch.nn.Module, *values: Any) -> None:
            if threading.get_ident() == thread:
                before[:] = [(leaf, _contents(leaf)) for leaf in tree_leaves(values)]

        def compare(module: torch.nn.Module, *values: Any) -> None:
            if threading.get_ident() == thread and not _unchanged(before, tree_leaves(values)):
                self._altering.add(found[module])

        with contextlib.ExitStack() as handles:
            for module in found:
                for register in (module.register_forward_pre_hook, module.register_forward_hook):
                    handles.enter_context(register(remember, prepend=True, with_kwargs=True))
                    handles.enter_context(register(compare, with_kwargs=True))
            yield bool(found)

    def stopping_if_altered(self, arguments: Mapping[str, Any], tokens: int) -> dict[str, Any]:
        """A hook shows what it does only by running. This ends the call before a token is drawn."""

        def stop(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if input_ids.shape[1] == tokens and (cause := self.why_uncached()):
                raise AlteredError(cause)
            return scores

        given = arguments.get("logits_processor") or ()
        return {**arguments, "logits_processor": LogitsProcessorList([stop, *given])}

    def _find(self) -> dict[torch.nn.Module, frozenset[int]]:
        """The ids of the user's hooks on each module that has some."""
        hooked = (
            m for m in self._model.inner.modules() if m._forward_pre_hooks or m._forward_hooks
        )
        return {module: ids for module in hooked if (ids := _users_hooks(module))}


def _users_hooks(module: torch.nn.Module) -> frozenset[int]:
    hooks = {**module._forward_pre_hooks, **module._forward_hooks}
    libraries = ("kvtier.", "transformers.")
    return frozenset(
        key
        for key, hook in hooks.items()
        if not (getattr(hook, "__module__", None) or "").startswith(libraries)
    )


def _contents(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    if isinstance(leaf, Cache):
        tensors = (
            getattr(layer, name, None) for layer in leaf.layers for name in ("keys", "values")
        )
        return [(id(t), t.is_inference() or t._version) for t in tensors if t is not None]
    return None


def _unchanged(before: list[tuple[Any, Any]], after: list[Any]) -> bool:
    return len(before) == len(after) and all(
        old is new
        and (torch.equal(kept, new) if isinstance(new, torch.Tensor) else kept == _contents(new))
        for (old, kept), new in zip(before, after, strict=True)
    )
