"""All that decides a page's bytes, beside the tokens, salt and adapter id in SGLang's hashes."""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from sglang.srt import runtime_context
from sglang.srt.environ import envs

import kvtier
from kvtier.engines import _fingerprint, _log
from kvtier.engines._options import read_flag, read_sharing, read_text

_LOGGER = logging.getLogger("kvtier")

# Every other argument in the sections below counts, so one that a later release adds can only cost
# hits. These say where something is or how it gets there, or act after the KV is made.
_IRRELEVANT_ARGUMENTS = re.compile(
    r"(speculative_draft_)?(model_path|(model_)?revision)|quantization_param_path|lora_paths"
    r"|download_dir|decrypted_.*|.*_(port|dir)|(remote_instance_)?weight_(loader|cache)_.*"
    r"|.*watermark.*|(sampling|grammar)_backend|.*_worker_num|allow(ed)?_.*|media_url_.*"
)
_IRRELEVANT_VARIABLES = re.compile(
    r"(?!SGLANG_OPT_)"  # These choose kernels, whatever else their names say.
    r".*_(AFFINITY|API_KEY|BIND|DIR|HOST|IP|LOG|LOGGING|PLUGINS|PORT|PROFILE|RANK|RUN_ID|TIMEOUT)"
    r"(_.*)?"
)
_EXECUTION_SECTIONS = (
    "features",
    "kernel",
    "mamba",
    "moe",
    "dllm",
    "deterministic",
    "comm",
    "overlap",
)
# With these the weights are what the model's path holds.
_FILE_FORMATS = (
    *("auto", "bitsandbytes", "dummy", "fastsafetensors", "gguf", "instanttensor", "layered"),
    *("mistral", "npcache", "pt", "runai_streamer", "safetensors", "sharded_state"),
)


class WeightWatch:
    """What has happened to the weights of this process. It outlasts a linker that is detached."""

    def __init__(self) -> None:
        self._changes = 0
        self._doubts = 0
        self._on_event: Callable[[], None] = lambda: None

    def report_to(self, on_event: Callable[[], None]) -> None:
        """In place of the one before, since a process has one linker at a time."""
        self._on_event = on_event

    def note_change(self) -> None:
        self._changes += 1
        self._on_event()

    def note_doubt(self) -> None:
        """They may have changed."""
        self._doubts += 1
        self._on_event()

    def events(self, *, is_trusted: bool) -> int:
        """Doubts count unless the weights are trusted and have never been seen to change."""
        return 0 if is_trusted and self._changes == 0 else self._changes + self._doubts


class Identity:
    """The namespace of an engine's keys. `own` is a name that only its ranks have."""

    def __init__(
        self, options: Mapping[str, Any], layout: object, own: str, watch: WeightWatch
    ) -> None:
        self._own = own
        self._watch = watch
        self._is_trusted = read_flag(options, "weights_never_change")
        self._shared = None
        if read_sharing(options) and watch.events(is_trusted=self._is_trusted) == 0:
            description = _describe(read_text(options, "model_version"))
            self._shared = _fingerprint.digest_of([description, layout]).hex()
            _log_parts({**description, "pools": layout})
        watch.report_to(self._end_sharing_if_due)

    @property
    def namespace(self) -> str:
        return self._shared or f"{self._own} {self._watch.events(is_trusted=self._is_trusted)}"

    def _end_sharing_if_due(self) -> None:
        if self._shared and self._watch.events(is_trusted=self._is_trusted) > 0:
            self._shared = None
            _LOGGER.warning(
                "after a flush or an update of the weights, even one that failed, kvtier shares "
                "this engine's pages with no other until it restarts; if the weights never "
                'change, set "weights_never_change": true'
            )


def _log_parts(parts: Mapping[str, Any]) -> None:
    _log.log_namespace(parts)
    for part in ("arguments", "variables"):
        for name, value in sorted(parts[part].items()):
            _LOGGER.debug("kvtier's namespace has %s.%s=%s", part, name, _log.short_digest(value))


def _describe(version: str | None) -> dict[str, Any]:
    model, speculation = runtime_context.get_model(), runtime_context.get_spec()
    execution, parallel = runtime_context.get_exec(), runtime_context.get_parallel()
    config = runtime_context.process_model_config()
    started_ns = _started_ns()
    sections = [model, speculation, runtime_context.get_lora(), runtime_context.get_mm()]
    sections += [getattr(execution, name) for name in _EXECUTION_SECTIONS]
    places = [(model.model_path, model.revision, model.load_format)]
    if speculation.speculative_draft_model_path:
        places.append(
            (
                speculation.speculative_draft_model_path,
                speculation.speculative_draft_model_revision,
                speculation.speculative_draft_load_format or model.load_format,
            )
        )
    return {
        "engine": ["sglang", metadata.version("sglang")],
        # Each kind of GPU picks its own attention kernels, and those their own bytes.
        "device": _device_name(),
        "arguments": {
            name: value
            for section in sections
            for name, value in section._fields.items()
            if not _IRRELEVANT_ARGUMENTS.fullmatch(name)
        },
        "variables": {
            name: value
            for name, value in os.environ.items()
            if name.startswith("SGLANG_")
            and hasattr(envs, name)
            and not _IRRELEVANT_VARIABLES.fullmatch(name)
        },
        "model": [_placeless(config.hf_config.to_dict()), config.dtype, config.quantization],
        "sharding": [parallel.tp_size, parallel.attn_dp_size],
        "weights": [
            _fingerprint.name_version(place[0], version)
            if version
            else _name_weights(*place, started_ns)
            for place in places
        ],
        "scales": model.quantization_param_path
        and _name_content(model.quantization_param_path, started_ns),
        # Their ids come from their names and paths. One that is loaded later gets a random id.
        "adapters": sorted(
            (each.lora_name, _name_content(each.lora_path, started_ns))
            for each in runtime_context.get_lora().lora_paths or ()
        ),
    }


def _started_ns() -> int:
    """Of this process, which loaded the weights."""
    # The 22nd field counts ticks since the boot. The second is a name, which may have spaces.
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    booted_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return booted_ns + ticks * 10**9 // os.sysconf("SC_CLK_TCK")


def _device_name() -> str:
    device = runtime_context.get_device().device
    return str(torch.cuda.get_device_name() if device == "cuda" else device)


def _placeless(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(name): _placeless(each) for name, each in config.items() if name != "_name_or_path"}


def _commit_of(repository: str, file: str, revision: str | None, folder: str | None) -> str | None:
    """Of a download from the hub, whose cache has a folder for each commit."""
    try:
        found = try_to_load_from_cache(repository, file, cache_dir=folder, revision=revision)
    except ValueError:  # no repository's name
        return None
    return Path(found).parent.name if isinstance(found, str) else None


def _name_weights(place: str, revision: str | None, load_format: str, started_ns: int) -> str:
    model = runtime_context.get_model()
    is_cached = model.weight_cache_mode == "client"
    if is_cached or load_format not in _FILE_FORMATS:
        cause = (
            "they come from a weight cache" if is_cached else f"the load format is {load_format}"
        )
        raise kvtier.FailedPreconditionError(
            f"kvtier cannot tell which weights were loaded: {cause}; name them with "
            '"model_version" in linker_extra_config'
        )
    commit = _commit_of(place, "config.json", revision, model.download_dir)
    return _fingerprint.name_weights(place, commit, started_ns, "linker_extra_config")


def _name_content(place: str, started_ns: int) -> str:
    """Of what is small enough to read, and what "model_version" does not cover."""
    path = Path(place)
    if not path.exists():
        if commit := _commit_of(place, "adapter_config.json", None, None):
            return f"{place}@{commit}"
        raise kvtier.FailedPreconditionError(
            f"kvtier cannot tell what was loaded from {place}; give it as a local path"
        )
    content = _fingerprint.content_of(path)
    if _fingerprint.changed_since(path, started_ns):
        raise kvtier.FailedPreconditionError(
            f"kvtier cannot tell what was loaded from {place}, which changed while the engine "
            "started; start again"
        )
    return content.hex()
