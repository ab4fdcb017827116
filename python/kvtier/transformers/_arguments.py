"""Which calls of generate() are refused, and which must run without the cache."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig

from kvtier._errors import InvalidArgumentError
from kvtier.transformers._model import Model

# Arguments of generate() that are no settings of GenerationConfig, and leave the KV alone.
_HARMLESS_ARGUMENTS = {
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
# Settings under which the KV that generate() leaves is not that of the one sequence it returns,
# each with its values that mean "off".
_UNSUPPORTED_SETTINGS: dict[str, tuple[object, ...]] = {
    "assistant_early_exit": (None,),
    "cache_implementation": ("dynamic", "hybrid", None),
    "is_assistant": (None, False),
    "num_beams": (None, 1),
    "num_return_sequences": (None, 1),
    "penalty_alpha": (None, 0),
    "prefill_chunk_size": (None,),
    "prompt_lookup_num_tokens": (None,),
    "token_healing": (None, False),
    "use_cache": (None, True),
    "use_mtp": (None, False),
}


def tokens_of(input_ids: torch.Tensor) -> torch.Tensor:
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


def setting(model: Model, arguments: Mapping[str, Any], name: str) -> Any:
    """The value that generate() will use."""
    value = getattr(arguments.get("generation_config"), name, None)
    if value is None:
        value = getattr(model.generation_config, name, None)
    return arguments.get(name, value)


def for_one_token(model: Model) -> dict[str, Any]:
    """Arguments that make one pass of generate(), whatever the model's own settings are."""
    arguments = {
        name: off[-1]
        for name, off in _UNSUPPORTED_SETTINGS.items()
        if setting(model, {}, name) not in off
    }
    unset = ("max_length", "min_new_tokens", "stop_strings", "guidance_scale", "dola_layers")
    return {**arguments, **dict.fromkeys(unset), "max_new_tokens": 1, "pad_token_id": 0}


def check(model: Model, arguments: Mapping[str, Any]) -> None:
    settings = vars(GenerationConfig())
    for name, value in arguments.items():
        if value is not None and name not in settings and name not in _HARMLESS_ARGUMENTS:
            raise InvalidArgumentError(f"{name} is not supported: the KV must follow from tokens")
    for name, off in _UNSUPPORTED_SETTINGS.items():
        if (value := setting(model, arguments, name)) not in off:
            raise InvalidArgumentError(f"{name} is {value!r}; PrefixCache needs {off[-1]!r}")


def asks_for_every_token(model: Model, arguments: Mapping[str, Any]) -> bool:
    """Whether the output has something for each token of the prompt, which a hit would lack."""
    names = ("output_attentions", "output_hidden_states")
    returned = setting(model, arguments, "return_dict_in_generate")
    return bool(returned) and any(setting(model, arguments, name) for name in names)


def has_padding(model: Model, arguments: Mapping[str, Any], prompt: torch.Tensor) -> bool:
    """Whether generate(), given no mask, would hide some of the prompt."""
    pad, ends = (setting(model, arguments, name) for name in ("pad_token_id", "eos_token_id"))
    if pad is None:
        return False
    pad = torch.as_tensor(pad, device="cpu")
    also_ends = ends is not None and torch.isin(torch.as_tensor(ends, device="cpu"), pad).any()
    return not also_ends and bool(torch.isin(prompt, pad).any())
