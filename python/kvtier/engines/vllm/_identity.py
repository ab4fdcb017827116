"""All that decides a page's bytes, beside the tokens that vLLM's block hashes cover."""

import logging
import os
import secrets
from pathlib import Path
from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

import kvtier
from kvtier.engines import _fingerprint, _log
from kvtier.engines._options import read_flag, read_text

_LOGGER = logging.getLogger("kvtier")

_CACHE_FIELDS = (
    "cache_dtype",
    "kv_cache_dtype_skip_layers",
    "kv_cache_layout",
    "kv_sharing_fast_prefill",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "prefix_caching_hash_algo",
    "sliding_window",
)
_MEDIA_FIELDS = (
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_scale_path",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)


class Identity:
    """The namespace of an engine's keys: here one that no other engine has."""

    def __init__(self) -> None:
        self._namespace = secrets.token_bytes(32)

    @property
    def namespace(self) -> bytes:
        """Of requests without an adapter."""
        return self._namespace

    def namespace_of(self, adapter: Any) -> bytes:
        """Within one engine, vLLM's block hashes tell adapters apart."""
        return self._namespace

    def reset(self) -> bool:
        """The weights may have changed. Returns whether the namespace has."""
        self._namespace = secrets.token_bytes(32)
        return True


class _Adapters:
    """Workers keep what they first loaded for an id, so an id that is ever in doubt stays so."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self._own = secrets.token_bytes(32)
        # By id: the stamp of its files, and their content.
        self._known: dict[int, tuple[bytes, bytes]] = {}
        self._doubtful: set[int] = set()

    def name(self, adapter: Any) -> bytes:
        """Its content. If that is not known for sure, something that no other engine has."""
        number, path = adapter.lora_int_id, Path(adapter.lora_path).expanduser()
        try:
            files = sorted(file for file in path.iterdir() if file.is_file())
            stamp = _fingerprint.digest_of([(file, _fingerprint.stamp_of(file)) for file in files])
            if number not in self._known and number not in self._doubtful:
                content = [(file.name, _fingerprint.content_of(file)) for file in files]
                if not _fingerprint.changed_since(path, self._started_ns):
                    self._known[number] = stamp, _fingerprint.digest_of(content)
        except OSError:
            stamp = b""
        if adapter.load_inplace or self._known.get(number, (None,))[0] != stamp:
            self._doubtful.add(number)
        return self._own + stamp if number in self._doubtful else self._known[number][1]


class SharedIdentity(Identity):
    """Equal for all engines whose pages are, until a reset."""

    def __init__(self, config: Any, kv_cache_config: Any, *, packs: bool) -> None:
        options = config.kv_transfer_config.kv_connector_extra_config
        self._is_stable = read_flag(options, "weights_never_change")
        self._shares = True
        self._started_ns = int(config.instance_id.partition("_")[0])
        self._adapters = _Adapters(self._started_ns)
        if not self._is_stable:
            _check_changes_are_seen(config)
        _check_media_are_hashed(config)
        _warn_of_random_hashes(config)
        version = read_text(options, "model_version")
        parts = self._describe(config, kv_cache_config, version)
        if packs:
            parts["pages"] = "packed"
        self._namespace = _fingerprint.digest_of(parts)
        _log.log_namespace(parts)

    def namespace_of(self, adapter: Any) -> bytes:
        if adapter is None:
            return self._namespace
        return _fingerprint.digest_of([self._namespace.hex(), self._adapters.name(adapter).hex()])

    def reset(self) -> bool:
        if self._is_stable:
            return False
        if self._shares:
            self._shares = False
            _LOGGER.warning(
                "after this reset the engine shares no pages until it restarts, since its weights "
                'may have changed; if they never do, set "weights_never_change": true'
            )
        return super().reset()

    def _describe(self, config: Any, kv_cache_config: Any, version: str | None) -> dict[str, Any]:
        parallel, speculation = config.parallel_config, config.speculative_config
        draft = speculation and speculation.draft_model_config
        return {
            "engine": ["vllm", vllm.__version__],
            # Each kind of GPU picks its own attention kernels, and those their own bytes.
            "device": [_device_name(), parallel.worker_cls],
            "model": self._describe_model(config.model_config, config.load_config, version),
            "draft": draft and self._describe_model(draft, config.load_config, version),
            "speculation": speculation and [speculation.method, speculation.num_speculative_tokens],
            "kernels": [
                config.attention_config.compile_factors(),
                config.mamba_config,
                envs.VLLM_BATCH_INVARIANT,
            ],
            "adapters": config.lora_config and config.lora_config.compile_factors(),
            "cache": {name: getattr(config.cache_config, name) for name in _CACHE_FIELDS},
            "groups": [
                [group.block_size, group.manager_config, list(group.kv_cache_specs.items())]
                for group in kv_cache_config.kv_cache_groups
            ],
            "sharding": [
                parallel.tensor_parallel_size,
                parallel.prefill_context_parallel_size,
                parallel.decode_context_parallel_size,
                parallel.cp_kv_cache_interleave_size,
            ],
        }

    def _describe_model(self, model: Any, loading: Any, version: str | None) -> dict[str, Any]:
        # vLLM's list for its compiled graphs: dtype, quantisation, the whole config.json as
        # overridden, and any field that a later release adds.
        factors = dict(model.compile_factors())
        for place in ("model", "model_weights", "revision"):
            factors.pop(place, None)
        media = model.multimodal_config
        return {
            "factors": factors,
            "media": media and [getattr(media, name) for name in _MEDIA_FIELDS],
            "loading": [loading.load_format, loading.model_loader_extra_config],
            "seed": model.seed if loading.load_format == "dummy" else None,
            "weights": self._name_weights(model, version),
        }

    def _name_weights(self, model: Any, version: str | None) -> str:
        place = model.model_weights or model.model
        if version:
            return _fingerprint.name_version(place, version)
        commit = None if model.model_weights else getattr(model.revision, "resolved", None)
        return _fingerprint.name_weights(
            place, commit, self._started_ns, "kv_connector_extra_config"
        )


def _device_name() -> str:
    try:
        return str(current_platform.get_device_name())
    except NotImplementedError:
        return str(current_platform.device_name)


def _check_changes_are_seen(config: Any) -> None:
    ways = {
        "--weight-transfer-config": config.weight_transfer_config,
        "--worker-extension-cls": config.parallel_config.worker_extension_cls,
        "VLLM_SERVER_DEV_MODE": envs.VLLM_SERVER_DEV_MODE,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
        and config.lora_config,
    }
    if found := [name for name, is_open in ways.items() if is_open]:
        raise kvtier.FailedPreconditionError(
            f"with {found[0]}, weights or adapters can change without kvtier seeing it, and other "
            'engines would get wrong pages; drop "server" and "store", or, if they never do, set '
            '"weights_never_change": true in kv_connector_extra_config'
        )


def _check_media_are_hashed(config: Any) -> None:
    media = config.model_config.multimodal_config
    if media and not (media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching):
        raise kvtier.FailedPreconditionError(
            "with --no-enable-prefix-caching and --mm-processor-cache-gb 0, vLLM numbers images "
            "instead of hashing them, and engines would take each other's; drop one of those flags"
        )


def _warn_of_random_hashes(config: Any) -> None:
    algorithm = config.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256") and "PYTHONHASHSEED" not in os.environ:
        _LOGGER.warning(
            "with %s, vLLM's block hashes differ between processes, so this engine will find no "
            "other's pages, nor its own after a restart; use --prefix-caching-hash-algo sha256, or "
            "give all engines the same PYTHONHASHSEED",
            algorithm,
        )
