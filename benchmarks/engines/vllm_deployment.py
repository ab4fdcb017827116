"""vLLM's replicas with one kind of host tier."""

from deployment import Replicas
from harness import Figures
from interfaces import PAGE_TOKENS
from kvtier_server import KvtierServer
from vllm_engine import VllmEngine


def shared_transfer(server: KvtierServer) -> Figures:
    return _kvtier(**server.engine_options)


def _kvtier(**options: object) -> Figures:
    return {"kv_connector": "KvtierConnector", "kv_connector_extra_config": options}


def _own(**options: object) -> Figures:
    return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": options}


class VllmDeployment(Replicas[VllmEngine]):
    """Its further tiers are "kvtier" (private pools), and vLLM's own: "vllm" (its defaults),
    "disk", or the name of an eviction policy.
    """

    def _start_engine(self, name: str) -> VllmEngine:
        setup = self._setup
        blocks = setup.device_pages + 1  # vLLM keeps one for padding
        flags = (
            f"--block-size={PAGE_TOKENS}",
            f"--max-model-len={setup.device_pages * PAGE_TOKENS}",
            f"--num-gpu-blocks-override={blocks}",
            # Without it vLLM measures the free memory, which other engines are taking.
            f"--kv-cache-memory-bytes={blocks * self._page_bytes}",
            *setup.flags,
        )
        return VllmEngine(self.run, name, setup.model, flags, self._transfer())

    def _expected(self) -> Figures:
        return {"page_bytes": self._page_bytes}

    def _transfer(self) -> Figures | None:
        if self._server:
            return shared_transfer(self._server)
        size = self._setup.host_pages // self._setup.replicas * self._page_bytes
        match self._setup.tier:
            case "none":
                return None
            case "kvtier":
                return _kvtier(cpu_bytes_to_use=size, packed_pages=self._setup.packed)
            case "vllm":
                return _own(cpu_bytes_to_use=size)
            case "disk":
                disk = {"type": "fs", "root_dir": str(self.run.scratch / self._name)}
                return _own(
                    cpu_bytes_to_use=size, spec_name="TieringOffloadingSpec", secondary_tiers=[disk]
                )
            case policy:
                return _own(cpu_bytes_to_use=size, eviction_policy=policy)
