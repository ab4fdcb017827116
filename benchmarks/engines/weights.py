"""Random weights that are equal in every process, and with which the KV shapes the reply.

The engines' own dummy weights are within 0.001 of zero, and hide a wrong page.
"""

import zlib
from typing import Any

import torch


def draw_weights(model: Any) -> None:
    weights = dict(model.named_parameters())
    # As the head too, large embeddings would repeat the last token with certainty.
    is_tied = not any("lm_head" in name for name in weights)
    for name, weight in weights.items():
        _draw(name, weight.data, is_large="embed_tokens" in name and not is_tied)


def _draw(name: str, weight: Any, *, is_large: bool) -> None:
    if weight.dim() == 0:  # a scale, whose initial value asks for the default
        return
    if weight.dim() > 1:
        gain = 2 if "qkv_proj" in name else 1  # sharpens attention
        deviation = 1 if is_large else gain * weight.shape[-1] ** -0.5
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        weight.normal_(std=deviation, generator=generator)
    elif name.endswith(".A"):  # Mamba's decay, slow enough for the state to matter
        weight.fill_(-0.05)
    else:
        weight.fill_(0 if name.endswith("bias") else 1)
