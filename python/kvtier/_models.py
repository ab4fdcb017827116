"""What PrefixCache must know of a Hugging Face model: whether it can serve it, and its shape."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from kvtier._core import KvGeometry
from kvtier._errors import InvalidArgumentError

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
    "cache_implementation": (None,),
    "num_beams": (None, 1),
    "num_return_sequences": (None, 1),
    "penalty_alpha": (None, 0),
    "prefill_chunk_size": (None,),
    "prompt_lookup_num_tokens": (None,),
    "token_healing": (None, False),
    "use_cache": (None, True),
    "use_mtp": (None, False),
}


def cache_keyword(model: PreTrainedModel) -> str:
    """The argument that takes the KV, which transformers has renamed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _refusal(model: PreTrainedModel, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"model is a {type(model).__name__}, which {reason}")


def _check_evaluating(model: PreTrainedModel) -> None:
    if model.training:
        raise _refusal(model, "is in training mode; call model.eval()")


def _check_architecture(model: PreTrainedModel) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise _refusal(model, "has an encoder; only decoder-only models are supported")
    rule = "every layer must keep K and V for all tokens"
    if getattr(model, "_is_stateful", False):
        raise _refusal(model, f"has recurrent layers; {rule}")
    for index, layer in enumerate(DynamicCache(config=model.config).layers):
        if type(layer) is not DynamicLayer:
            kind = "sliding-window" if getattr(layer, "is_sliding", False) else type(layer).__name__
            kind = "recurrent" if "LinearAttention" in kind else kind
            raise _refusal(model, f"has a {kind} layer (layer {index}); {rule}")
    if any(hasattr(module, "rope_deltas") for module in model.modules()):
        raise _refusal(model, "shifts the positions after a cached prefix by earlier calls' images")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") in ("dynamic", "longrope"):
            kind = parameters["rope_type"]
            raise _refusal(model, f"has {kind} RoPE, so that a prefix's KV depends on what follows")


def _compute_kv(model: PreTrainedModel, tokens: list[int]) -> DynamicCache:
    kv = DynamicCache(config=model.config)
    with torch.no_grad():
        ids = torch.tensor([tokens], device=model.device)
        model(
            ids, attention_mask=torch.ones_like(ids), use_cache=True, **{cache_keyword(model): kv}
        )
    if not kv.layers or any(layer.get_seq_length() != len(tokens) for layer in kv.layers):
        raise _refusal(model, "does not keep one K and V for each token in each layer")
    return kv


def _check_causality(model: PreTrainedModel, kv: DynamicCache, other_ending: DynamicCache) -> None:
    """Compares the first token in the second layer, before rounding errors can add up."""
    one, other = (each.layers[:2][-1].values[:, :, 0].float() for each in (kv, other_ending))
    if (one - other).norm() > 0.05 * one.norm():
        raise _refusal(model, "attends to later tokens, so that a prefix's KV depends on them")


def probe(model: PreTrainedModel, page_size: int) -> tuple[KvGeometry, torch.device]:
    """Runs a few tokens through the model, since configurations name their facts in many ways."""
    _check_architecture(model)
    _check_evaluating(model)
    tokens = model.config.get_text_config(decoder=True).vocab_size
    kv = _compute_kv(model, [tokens * eighth // 8 for eighth in (1, 2, 3, 4)])
    _check_causality(
        model, kv, _compute_kv(model, [tokens * eighth // 8 for eighth in (1, 5, 6, 7)])
    )
    keys, values = kv.layers[0].keys, kv.layers[0].values
    for index, layer in enumerate(kv.layers):
        for tensor, first in ((layer.keys, keys), (layer.values, values)):
            like_first = tensor.shape == first.shape and tensor.shape[1] == keys.shape[1]
            if not like_first or (tensor.dtype, tensor.device) != (keys.dtype, keys.device):
                raise _refusal(model, f"has KV of another shape, dtype or device in layer {index}")
    geometry = KvGeometry.mha(
        layers=len(kv.layers),
        kv_heads=keys.shape[1],
        head_dim=keys.shape[3],
        value_head_dim=values.shape[3],
        dtype=keys.dtype,
        page_size=page_size,
    )
    return geometry, keys.device


def precision(model: PreTrainedModel) -> str:
    """How the model computes now, on this thread."""
    kind = model.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else "off"
    return f"in {model.dtype} on {kind}, with autocast {autocast}"


def describe(model: PreTrainedModel) -> str:
    """All that decides the KV of some tokens, except the weights."""
    config = model.config.to_dict()
    for incidental in ("_name_or_path", "transformers_version"):
        config.pop(incidental, None)
    settings = json.dumps(config, sort_keys=True, default=str)
    return f"{type(model).__name__} {precision(model)} {settings}"


def hash_weights(model: PreTrainedModel) -> str:
    digest = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def check_generate_arguments(model: PreTrainedModel, arguments: Mapping[str, Any]) -> None:
    _check_evaluating(model)
    settings = vars(GenerationConfig())
    for name, value in arguments.items():
        if value is not None and name not in settings and name not in _HARMLESS_ARGUMENTS:
            raise InvalidArgumentError(f"{name} is not supported: the KV must follow from tokens")
    given = arguments.get("generation_config")
    for name, off in _UNSUPPORTED_SETTINGS.items():
        value = getattr(given, name, None)
        if value is None:
            value = getattr(model.generation_config, name, None)
        value = arguments.get(name, value)
        if value not in off:
            raise InvalidArgumentError(f"{name} is {value!r}; PrefixCache needs {off[-1]!r}")
