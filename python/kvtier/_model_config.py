"""From a Hugging Face config to layer groups."""

import json
import os
from collections.abc import Mapping
from typing import Any, Protocol

from kvtier._core import ModelGeometry, _read_model_config
from kvtier._errors import InvalidArgumentError


class _Config(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def read_model_config(
    config: str | os.PathLike[str] | Mapping[str, Any] | _Config,
    *,
    page_size: int = 16,
    ranks: int = 1,
    kv_dtype: object = None,
    state_dtype: object = None,
) -> ModelGeometry:
    """What one of `ranks` tensor-parallel ranks holds of a model's cache.

    `config` is the path of a config.json or of its folder, that file's contents as a dict, or a
    config of transformers. The dtypes are PyTorch's or their names; by default the config decides.
    A key that may change the cache and is not understood raises InvalidArgumentError.
    kvtier/model_config.h has the rules.
    """
    is_path = False
    if isinstance(config, str | os.PathLike):
        source, is_path = os.fspath(config), True
    elif isinstance(config, Mapping):
        source = json.dumps(dict(config), default=str)
    elif hasattr(config, "to_dict"):
        source = json.dumps(config.to_dict(), default=str)
    else:
        kind = type(config).__name__
        raise InvalidArgumentError(f"config is a {kind}; it must be a path, a dict or a config")
    return _read_model_config(source, is_path, page_size, ranks, kv_dtype, state_dtype)
