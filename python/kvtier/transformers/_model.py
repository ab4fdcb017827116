"""A Hugging Face model inside its wrappers, and the kinds of model that cannot be served."""

import inspect
import json
import sys
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from kvtier._errors import InvalidArgumentError

_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
# Their generate() drops the cache where a sequence outgrows original_max_position_embeddings.
_RESTARTING_FAMILIES = ("phi3", "phi4_multimodal", "phimoe")


def _cache_keyword(model: PreTrainedModel) -> str:
    """The argument that takes the KV, and the field of the output that returns it."""
    parameters = inspect.signature(model.forward).parameters
    names = ("cache", "cache_params", "state")
    return next((name for name in names if name in parameters), "past_key_values")


class Model:
    """`outer` is what the user gave, such as a PeftModel, and `inner` the model that it runs."""

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        modules = outer.modules() if isinstance(outer, torch.nn.Module) else ()
        inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
        if inner is None or not inner.can_generate():
            raise self.refusal("is no transformers model with generate()")
        self.inner = inner
        self.text_config = inner.config.get_text_config(decoder=True)
        self.cache_keyword = _cache_keyword(inner)
        self._check_architecture()
        self.check_mode()

    def refusal(self, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"model is a {type(self.outer).__name__}, which {reason}")

    @property
    def device(self) -> torch.device:
        """Where its input goes. Offloaded weights are on no device."""
        device = self.inner.device
        if device.type != "meta":
            return device
        hooks = (getattr(module, "_hf_hook", None) for module in self.inner.modules())
        places = (getattr(hook, "execution_device", None) for hook in hooks)
        return torch.device(next((place for place in places if place is not None), device))

    @property
    def precision(self) -> str:
        """How it computes now, on this thread."""
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else "off"
        return f"in {self.inner.dtype} on {kind}, with autocast {autocast}"

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.inner.config.to_dict()
        for incidental in ("_name_or_path", "transformers_version"):
            config.pop(incidental, None)
        return config

    @property
    def generation_config(self) -> Any:
        """A PeftModel hands its own to the inner model at each call."""
        return getattr(self.outer, "generation_config", self.inner.generation_config)

    @property
    def description(self) -> str:
        """Part of every stored page's key."""
        config = json.dumps(self.config, sort_keys=True, default=str)
        return f"{type(self.outer).__name__} {self.precision} {config}"

    @property
    def adapters(self) -> dict[str, Any]:
        """PEFT's configuration of each adapter."""
        return getattr(self.outer, "peft_config", {})

    def new_cache(self) -> DynamicCache | None:
        """None if the model makes one of its own kind."""
        if self.inner._supports_default_dynamic_cache():
            return DynamicCache(config=self.inner.config)
        return None

    def keeps_cache_for(self, tokens: int) -> bool:
        """Whether generate() uses the cache that it is given with a prompt of this length."""
        if self.text_config.model_type not in _RESTARTING_FAMILIES:
            return True
        return tokens <= getattr(self.text_config, "original_max_position_embeddings", tokens)

    def check_mode(self) -> None:
        """Refuses what can be turned on at any time."""
        if self.outer.training or self.inner.training:
            raise self.refusal("is in training mode; call model.eval()")
        for name, adapter in self.adapters.items():
            if adapter.is_prompt_learning:
                raise self.refusal(f"has the adapter {name!r} that puts tokens before the prompt")
            if getattr(adapter, "alora_invocation_tokens", None) or adapter.peft_type == "XLORA":
                raise self.refusal(f"has the adapter {name!r} whose KV depends on later tokens")

    def check_masks_windows(self) -> None:
        """A model may keep a window in its cache, and yet attend to all tokens of one pass."""
        sources = {sys.modules.get(type(module).__module__) for module in self.inner.modules()}
        if not any(hasattr(source, name) for source in sources for name in _WINDOW_MASKS):
            raise self.refusal("has a sliding window that its attention mask ignores")

    def _check_architecture(self) -> None:
        if self.inner.config.is_encoder_decoder:
            raise self.refusal("has an encoder; only decoder-only models are supported")
        if self.device.type == "meta":
            raise self.refusal("has no weights: it is on the meta device")
        if any(hasattr(module, "rope_deltas") for module in self.inner.modules()):
            raise self.refusal(
                "shifts the positions after a cached prefix by earlier calls' images"
            )
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        for parameters in (rope, *rope.values()):
            kind = parameters.get("rope_type") if isinstance(parameters, dict) else None
            if kind in ("dynamic", "longrope"):
                raise self.refusal(
                    f"has {kind} RoPE, so that a prefix's KV depends on what follows"
                )
