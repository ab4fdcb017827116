"""Runs a few tokens through a model, to learn what it caches and whether it can resume from it."""

from typing import Any

import torch

from kvtier._errors import Error
from kvtier.transformers import _arguments
from kvtier.transformers._generation import Generation
from kvtier.transformers._layout import Layout, Part, Path
from kvtier.transformers._model import Model

_HEAD = 4
# Sixteenths of the vocabulary, which keeps clear of the special tokens at its ends.
_PROMPTS = ((2, 4, 6, 8, 10, 12, 14), (13, 3, 9, 5, 11, 7, 1))


def probe(model: Model) -> tuple[Layout, bool]:
    """The layout, and whether the model reads its states only in a pass of one token."""
    gpus = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            sixteenths = torch.tensor(_PROMPTS, device=model.device)
            prompts = (sixteenths * model.text_config.vocab_size // 16)[:, None]
            layout = _learn_layout(model, prompts[0])
            by_token = _ignores_states(model, layout, prompts[0])
            # Rounding may send one token to another expert, so one failure proves nothing.
            fault = _find_fault(model, layout, by_token, prompts[0])
            if fault and _find_fault(model, layout, by_token, prompts[1]):
                raise model.refusal(fault)
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise model.refusal(f"fails to go on from a cache of some tokens ({cause})") from error
    return layout, by_token


def _forward(model: Model, tokens: torch.Tensor, cache: Any) -> Any:
    return model.inner(tokens, use_cache=True, return_dict=True, **{model.cache_keyword: cache})


def _cache_of(model: Model, tokens: torch.Tensor) -> Any:
    cache = model.new_cache()
    return _forward(model, tokens, cache).get(model.cache_keyword, cache)


def _learn_layout(model: Model, prompt: torch.Tensor) -> Layout:
    samples = {tokens: _cache_of(model, prompt[:, :tokens]) for tokens in (_HEAD, prompt.shape[1])}
    states = (getattr(module, "recurrent_states", None) for module in model.inner.modules())
    if any(isinstance(state, torch.Tensor) for state in states):
        raise model.refusal("keeps recurrent state in its modules, outside its cache")
    layout = Layout(model, samples, _learn_compression(model, prompt, samples[_HEAD]))
    if not layout.parts:
        raise model.refusal("keeps no K and V, and no recurrent state, in a cache")
    if len({part.device for part in layout.parts}) > 1:
        raise model.refusal("has layers on several devices")
    if layout.windows:
        model.check_masks_windows()
    if getattr(model.inner, "_is_stateful", False) and not layout.states:
        raise model.refusal("keeps recurrent state outside its cache")
    return layout


def _learn_compression(model: Model, prompt: torch.Tensor, sample: Any) -> dict[Path, int]:
    """The tokens in a row of each compressed part, which only a layer's history tells."""
    if not any(
        getattr(layer, "compression_tails", None) for layer in getattr(sample, "layers", ())
    ):
        return {}
    cache: Any = model.new_cache()
    cache.activate_past_recording()
    _forward(model, prompt, cache)
    return {
        ("layers", index, "compressed_states", name): history[0][0]
        for index, layer in enumerate(cache.layers)
        for name, history in getattr(layer, "compression_history", {}).items()
    }


def _differ(one: torch.Tensor, other: torch.Tensor, tolerance: float) -> bool:
    one, other = one.float(), other.float()
    return one.shape != other.shape or not (one - other).norm() <= tolerance * one.norm()


def _ignores_states(model: Model, layout: Layout, prompt: torch.Tensor) -> bool:
    """Whether a pass of several tokens gives the same logits from another state, as in Mamba."""

    def logits(spoilt: list[Part]) -> torch.Tensor:
        cache = _cache_of(model, prompt[:, :_HEAD])
        for part in spoilt:
            part.read(cache).fill_(16)
        return _forward(model, prompt[:, _HEAD:], cache).logits

    kinds = (
        [part for part in layout.states if name in part.path and part.dtype.is_floating_point]
        for name in ("conv_states", "recurrent_states")
    )
    return any(parts and not _differ(logits([]), logits(parts), 0.02) for parts in kinds)


def _generate(
    model: Model,
    layout: Layout,
    prompt: torch.Tensor,
    cache: Any = None,
    hit: int = 0,
    by_token: bool = False,
) -> dict[Part, torch.Tensor]:
    """The last states, and the rows that follow the hit."""
    generation = Generation(model, layout, cache, hit, by_token=by_token)
    generation.run(prompt, _arguments.for_one_token(model))
    tokens = prompt.shape[1]
    if not generation.has_rows_for(tokens):
        raise model.refusal("does not keep one K and V for each token in each layer")
    rows = {p: generation.rows(p, hit, tokens) for p in layout.parts if p not in layout.states}
    return {**rows, **generation.snapshots.get(tokens, {})}


def _find_fault(model: Model, layout: Layout, by_token: bool, prompt: torch.Tensor) -> str | None:
    """Compares the KV of a prompt with that of a head of it, and of the rest after that head."""
    whole = _generate(model, layout, prompt)
    parts, tolerance = _comparable(model, layout)
    rows = [part for part in parts if part.kind != "recurrent" and part.row_tokens == 1]
    states = {part: whole[part] for part in parts if part.kind == "recurrent"}
    for hit in (_HEAD, prompt.shape[1] - 1):  # models take another path for a single token
        head = _generate(model, layout, prompt[:, :hit])
        if any(_differ(whole[part][:hit], head[part], tolerance) for part in rows):
            return "attends to later tokens, or quantises a prefix together with them"
        cache = layout.build(hit, {part: t[part.first_token(hit) :] for part, t in head.items()})
        rest = _generate(model, layout, prompt, cache, hit, by_token)
        expected = {part: whole[part][hit:] for part in rows} | states
        if any(_differ(tensor, rest[part], tolerance) for part, tensor in expected.items()):
            return "computes other KV after a cached prefix than in one pass"
    return None


def _comparable(model: Model, layout: Layout) -> tuple[list[Part], float]:
    """The parts to compare, and the tolerance. Coarse rounding adds up, so leaves two layers."""
    float32 = model.inner.dtype == torch.float32 and not torch.is_autocast_enabled(
        model.device.type
    )
    # A GPU may compute float32 in TF32.
    plain = model.device.type == "cpu" and all(
        type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
        for weight in model.inner.parameters()
    )
    layers = sorted({part.layer for part in layout.parts})[: None if float32 and plain else 2]
    return [part for part in layout.parts if part.layer in layers], 0.005 if float32 else 0.05
