"""What decides a model's KV besides its configuration and its weights: its modules' attributes."""

import contextlib
import copy
import enum
import functools
import types
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvtier.transformers._model import Model

_SCALARS = {bool, int, float, str, type(None)}
_PLAIN_WEIGHTS = {torch.nn.Parameter, torch.Tensor, type(None)}
_IGNORED = {*vars(torch.nn.Module()), "_hf_hook", "_old_forward", "name_or_path"} - {"training"}
# Given one mask, these differ only by rounding, unless the model caps its attention's logits.
_ALIKE_ATTENTION = ("eager", "sdpa", "flash_attention_", "flex_attention")
_DEPTH = 5


class Settings:
    """A snapshot of each module's class and attributes, such as an adapter's scale.

    transformers and PyTorch keep theirs in public scalars. Of any other module, all is taken.
    """

    def __init__(self, model: Model, root: torch.nn.Module | None = None) -> None:
        self._model = model
        self.modules: dict[str, dict[str, Any]] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        """Those that attributes hold, and that are no parameters or buffers."""
        for name, module in (model.inner if root is None else root).named_modules():
            if module.training and isinstance(module, torch.nn.Dropout) and module.p:
                raise model.refusal(f"has {name} in training mode; call model.eval()")
            self.modules[name] = self._read(name, module)

    def unusual(self) -> dict[str, dict[str, Any]]:
        """The settings that a model made from the same configuration would not have."""
        skeleton = _skeleton_of(self._model.inner)
        if skeleton is None:
            return self.modules
        usual = Settings(self._model, skeleton).modules
        usual[""].pop("attention", None)
        usual[""]["class"] = self.modules[""]["class"]
        found = {}
        for name, settings in self.modules.items():
            expected = usual.get(name, {})
            if settings["class"] == expected.get("class"):
                # Loading a model leaves notes on it, which the code of its class does not read.
                read = {*expected, "forward", "attention"}
                settings = {
                    key: value
                    for key, value in settings.items()
                    if key in read and value != expected.get(key)
                }
            if settings:
                found[name] = settings
        return found | {name: {} for name in usual if name not in self.modules}

    def _read(self, name: str, module: torch.nn.Module) -> dict[str, Any]:
        kind, attributes = type(module), vars(module)
        if kind.__module__.startswith(("torch.", "transformers")) or not name:
            settings = {
                key: value
                for key, value in attributes.items()
                if type(value) in _SCALARS and key[0] != "_" and key not in _IGNORED
            }
        else:
            settings = {
                key: self._describe(f"{name}.{key}", value)
                for key, value in attributes.items()
                if key not in _IGNORED and key != "forward"
            }
        settings = {key: value for key, value in settings.items() if _may_matter(module, key)}
        for key, weight in module._parameters.items():
            # bitsandbytes keeps the scales in attributes of the weight.
            if type(weight) not in _PLAIN_WEIGHTS and not hasattr(weight, "__tensor_flatten__"):
                settings[key] = self._describe(f"{name}.{key}", vars(weight))
        settings["class"] = f"{kind.__module__}.{kind.__qualname__}"
        # The whole model's is replaced only to compile or trace it. accelerate keeps the original.
        if name and "forward" in attributes:
            forward = attributes.get("_old_forward", attributes["forward"])
            if getattr(forward, "__func__", None) is not kind.forward:
                settings["forward"] = self._describe(f"{name}.forward", forward)
        if isinstance(module, PreTrainedModel) and not name:
            config = module.config.get_text_config(decoder=True)
            attention = config._attn_implementation or "eager"
            capped = getattr(config, "attn_logit_softcapping", None)
            if capped or not attention.startswith(_ALIKE_ATTENTION):
                settings["attention"] = attention
        return settings

    def _describe(self, name: str, value: Any, depth: int = _DEPTH) -> Any:
        """Plain data that is equal in every process."""
        if type(value) in _SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            self.tensors[name] = value
            return "tensor"
        if isinstance(value, (enum.Enum, type, torch.dtype, torch.Size, bytes)):
            return repr(value)
        if isinstance(value, (set, frozenset)):
            return sorted(map(str, value))
        if depth == 0 or isinstance(value, (torch.nn.Module, PreTrainedConfig, types.ModuleType)):
            return type(value).__qualname__
        return [
            type(value).__qualname__,
            *(
                (str(key), self._describe(f"{name}.{key}", member, depth - 1))
                for key, member in _members(value).items()
            ),
        ]


def _skeleton_of(model: PreTrainedModel) -> torch.nn.Module | None:
    """A model without weights, of the nearest class that the configuration alone can build."""
    for kind in type(model).__mro__:
        with contextlib.suppress(Exception), torch.device("meta"), torch.random.fork_rng([]):
            return kind(copy.deepcopy(model.config)).eval()
    return None


def _may_matter(module: torch.nn.Module, attribute: str) -> bool:
    """False for those that leave the KV alone, and that ordinary steps after loading leave stale.

    Such steps are adding tokens and preparing to train. Stored pages' keys depend on this list.
    """
    if attribute == "training":
        return type(module) not in (torch.nn.Embedding, torch.nn.Linear, torch.nn.ModuleList)
    if attribute in ("loss_type", "padding_idx", "vocab_size"):
        return not isinstance(module, (torch.nn.Embedding, PreTrainedModel))
    if attribute in ("attention_dropout", "gradient_checkpointing"):
        return bool(module.training)
    # Only dynamic RoPE reads these, and it is refused.
    return attribute not in ("max_seq_len_cached", "original_max_seq_len")


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, types.FunctionType):
        code = value.__code__
        return {
            "code": (value.__qualname__, code.co_code, code.co_names, code.co_consts),
            "defaults": (value.__defaults__, value.__kwdefaults__),
            "closure": [cell.cell_contents for cell in value.__closure__ or ()],
        }
    if isinstance(value, types.BuiltinFunctionType):
        return {"name": value.__qualname__}
    return dict(getattr(value, "__dict__", {}))
