"""vLLM's replicas with one kind of host tier."""

from dataclasses import dataclass

import models
from harness import Failure, Figures, Run
from interfaces import PAGE_TOKENS
from kvtier_server import KvtierServer
from vllm_engine import VllmEngine

# Longer than one step's prefill.
_WARM_UP_TOKENS = 9216


def shared_transfer(server: KvtierServer) -> Figures:
    # The development endpoints could change the weights, so kvtier wants the promise.
    return _kvtier(server=server.socket, weights_never_change=True)


def _kvtier(**options: object) -> Figures:
    return {"kv_connector": "KvtierConnector", "kv_connector_extra_config": options}


def _own(**options: object) -> Figures:
    return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": options}


@dataclass(frozen=True)
class VllmSetup:
    """`host_pages` are of all replicas together.

    `tier` is "kvtier" (private pools), "server" (one kvtier serve), "none", or vLLM's own: "vllm"
    (its defaults), "disk", or the name of an eviction policy.
    """

    run: Run
    model: str
    flags: tuple[str, ...]
    tier: str
    device_pages: int
    host_pages: int
    replicas: int = 1

    def deploy(self) -> "VllmDeployment":
        return VllmDeployment(self)


class VllmDeployment:
    """A `Deployment`."""

    def __init__(self, setup: VllmSetup) -> None:
        self.engines: list[VllmEngine] = []
        self.token_bytes = models.token_bytes(setup.model)
        self.run = setup.run
        self._setup = setup
        self._name = f"{setup.tier}-{setup.host_pages}"
        self._page_bytes = PAGE_TOKENS * self.token_bytes
        self._server: KvtierServer | None = None

    def launch(self) -> None:
        setup = self._setup
        if setup.tier == "server" and not self._server:
            self._server = KvtierServer(self.run, self._name, setup.host_pages * self._page_bytes)
            self._server.wait_until_ready()
        blocks = setup.device_pages + 1  # vLLM keeps one for padding
        flags = (
            f"--block-size={PAGE_TOKENS}",
            f"--max-model-len={setup.device_pages * PAGE_TOKENS}",
            f"--num-gpu-blocks-override={blocks}",
            # Without it vLLM measures the free memory, which other engines are taking.
            f"--kv-cache-memory-bytes={blocks * self._page_bytes}",
            *setup.flags,
        )
        for replica in range(setup.replicas):
            name = f"{self._name}-{replica}"
            self.engines.append(VllmEngine(self.run, name, setup.model, flags, self._transfer()))

    def wait_until_warm(self) -> None:
        for engine in self.engines:
            engine.wait_until_warm(_WARM_UP_TOKENS)
            page_bytes = engine.probe("describe_engine")["page_bytes"]
            if page_bytes != self._page_bytes:
                raise Failure(f"a page has {page_bytes} bytes, and the sizes count on other pages")
        if self._server and (pages := self._server.pool()["pages"]) != self._setup.host_pages:
            raise Failure(f"the server has {pages} pages, not {self._setup.host_pages}")

    def kill_engines(self) -> None:
        while self.engines:
            self.engines.pop().kill()

    def clear(self) -> None:
        for engine in self.engines:
            engine.forget_device_cache(host=True)
            engine.counters()  # a step ends the reset
        if self._server:
            self._server.clear()

    def close(self) -> None:
        self.kill_engines()
        if self._server:
            self._server.close()
            self._server = None

    def _transfer(self) -> Figures | None:
        if self._server:
            return shared_transfer(self._server)
        size = self._setup.host_pages // self._setup.replicas * self._page_bytes
        match self._setup.tier:
            case "none":
                return None
            case "kvtier":
                return _kvtier(cpu_bytes_to_use=size)
            case "vllm":
                return _own(cpu_bytes_to_use=size)
            case "disk":
                disk = {"type": "fs", "root_dir": str(self.run.scratch / self._name)}
                return _own(
                    cpu_bytes_to_use=size, spec_name="TieringOffloadingSpec", secondary_tiers=[disk]
                )
            case policy:
                return _own(cpu_bytes_to_use=size, eviction_policy=policy)
