"""Runs inside vLLM's worker: --worker-extension-cls vllm_probe.Probe."""

from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer import get_kv_transfer_group

import vllm_weights
from harness import Figures
from vllm_copy_clock import CopyClock
from vllm_profile import ConnectorClock, FunctionProfile

# vLLM imports this module before it loads the model.
vllm_weights.replace_dummy_loader()


def _offloading_worker() -> Any:
    return get_kv_transfer_group().connector_worker.worker


class Probe:
    """vLLM mixes this into its worker, and POST /collective_rpc calls the methods."""

    def describe_engine(self: Any) -> Figures:
        config = self.vllm_config
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        return {
            "vllm": vllm.__version__,
            "torch": str(torch.__version__),
            "card": torch.cuda.get_device_name(),
            "free_gpu_mib": torch.cuda.mem_get_info()[0] >> 20,
            "groups": len(groups),
            "page_tokens": config.cache_config.block_size,
            "page_bytes": sum(s.page_size_bytes for s in groups[0].kv_cache_specs.values()),
            "layout": config.cache_config.kv_cache_layout,
            "graphs": config.compilation_config.cudagraph_mode.name,
        }

    def wipe_cache(self: Any) -> None:
        torch.cuda.synchronize()
        with torch.inference_mode():
            for layer in self.model_runner.kv_caches:
                layer.zero_()
        torch.cuda.synchronize()

    def watch_next_load(self: Any) -> None:
        """Of an engine on a kvtier server."""
        worker = _offloading_worker()

        def submit_load(job: int, pages: Any, *args: Any, **kwargs: Any) -> Any:
            del worker.submit_load
            self.probe_pages = list(pages.ids)
            return worker.submit_load(job, pages, *args, **kwargs)

        self.probe_pages = []
        worker.submit_load = submit_load

    def pages_of_watched_load(self: Any) -> Any:
        return self.probe_pages

    def start_copy_clock(self: Any) -> None:
        self.probe_instrument = CopyClock(_offloading_worker())

    def start_connector_clock(self: Any) -> None:
        self.probe_instrument = ConnectorClock()

    def start_function_profile(self: Any) -> None:
        self.probe_instrument = FunctionProfile()

    def stop_instrument(self: Any, *args: str) -> Any:
        return self.probe_instrument.stop(*args)
