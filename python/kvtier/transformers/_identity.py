"""Whose KV a page holds: the model as it was at the start, and how it has changed since."""

import hashlib
import threading
from typing import Any

from kvtier._records import ModelIdentity
from kvtier.transformers import _weights
from kvtier.transformers._model import Model
from kvtier.transformers._settings import Settings

# Programs set these on a model that is already loaded, and no layer reads them.
_GENERATION_FIELDS = ("_token_id", "use_cache", "output_attentions", "output_hidden_states")


class Identity:
    """Thread-safe."""

    def __init__(self, model: Model, weights_version: str | None, has_store: bool) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._config = self._read_config()
        settings = Settings(model)
        self._settings = settings.modules
        self._stamps = _weights.stamps_of(_weights.registered(model.outer) | settings.tensors)
        self._changed_weights: dict[str, str] = {}
        self._renamed = False

        # The hash is no weights version, since set_weights_version would replace it.
        name = (
            self._name_weights(settings, weights_version) if has_store else model.inner.name_or_path
        )
        self.initial = ModelIdentity(
            model=f"{model.description} {name}", weights_version=weights_version or ""
        )

    def config_changed(self) -> bool:
        return self._read_config() != self._config

    def note_new_weights_version(self) -> None:
        """The weights that the next call finds are those that the version names."""
        with self._lock:
            self._renamed = True

    def changes(self) -> bytes:
        """A digest of the settings and the weights that have changed, or nothing if none has."""
        with self._lock:
            settings = Settings(self._model)
            tensors = _weights.registered(self._model.outer) | settings.tensors
            stamps = _weights.stamps_of(tensors)
            if self._renamed:
                self._changed_weights, self._renamed = {}, False
            elif stamps != self._stamps:
                for name in stamps.keys() | self._stamps.keys():
                    if stamps.get(name) != self._stamps.get(name):
                        value = {name: tensors.get(name)}
                        self._changed_weights[name] = _weights.digest_of(self._model.outer, value)
            self._stamps = stamps
            if settings.modules == self._settings and not self._changed_weights:
                return b""
            return _digest((settings.modules, sorted(self._changed_weights.items())))

    def _read_config(self) -> dict[str, Any]:
        config = self._model.config
        return {key: value for key, value in config.items() if not key.endswith(_GENERATION_FIELDS)}

    def _name_weights(self, settings: Settings, weights_version: str | None) -> str:
        """For an ordinary model only the hash or the name: stored pages' keys depend on that."""
        outer = self._model.outer
        tensors = _weights.registered(outer)
        if weights_version is None:
            name = _weights.digest_of(outer, tensors)
            others = _weights.packed(outer) | settings.tensors
        else:
            name = self._model.inner.name_or_path
            adapters = self._model.adapters.keys()
            others = {key: t for key, t in tensors.items() if adapters & set(key.split("."))}
        unusual = settings.unusual()
        if unusual or others:
            name += " " + _digest((unusual, _weights.digest_of(outer, others))).hex()
        return name


def _digest(description: object) -> bytes:
    return hashlib.sha256(repr(description).encode()).digest()
