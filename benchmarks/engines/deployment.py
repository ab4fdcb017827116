"""An engine's replicas with one kind of host tier."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import models
from comparison import D
from harness import Failure, Figures, Run
from http_engine import HttpEngine
from interfaces import PAGE_TOKENS
from kvtier_server import KvtierServer

E = TypeVar("E", bound=HttpEngine)

# Longer than one step's prefill.
_WARM_UP_TOKENS = 9216


@dataclass(frozen=True)
class ReplicaSetup(Generic[D]):
    """`host_pages` are of all replicas together.

    `tier` is "server" (one kvtier serve), "none", or another that `kind` knows. With `packed`,
    kvtier's tier has the same bytes, and so slightly fewer pages.
    """

    kind: Callable[["ReplicaSetup[Any]"], D]
    run: Run
    model: str
    flags: tuple[str, ...]
    tier: str
    device_pages: int
    host_pages: int
    replicas: int = 1
    packed: bool = False

    def deploy(self) -> D:
        return self.kind(self)


class Replicas(ABC, Generic[E]):
    """A `Deployment`."""

    def __init__(self, setup: ReplicaSetup[Any]) -> None:
        self.engines: list[E] = []
        self.token_bytes = models.token_bytes(setup.model)
        self.run = setup.run
        self._setup = setup
        self._name = f"{setup.tier}-{setup.host_pages}" + ("-packed" if setup.packed else "")
        self._page_bytes = PAGE_TOKENS * self.token_bytes
        self._server: KvtierServer | None = None

    @abstractmethod
    def _start_engine(self, name: str) -> E: ...

    @abstractmethod
    def _expected(self) -> Figures:
        """What each engine must say of itself for the sides to be equal."""

    def launch(self) -> None:
        setup = self._setup
        if setup.tier == "server" and not self._server:
            size = setup.host_pages * self._page_bytes
            self._server = KvtierServer(self.run, self._name, size, packed=setup.packed)
            self._server.wait_until_ready()
        for replica in range(setup.replicas):
            self.engines.append(self._start_engine(f"{self._name}-{replica}"))

    def wait_until_warm(self) -> None:
        for engine in self.engines:
            engine.wait_until_warm(_WARM_UP_TOKENS)
            found = engine.probe("describe_engine")
            for name, value in self._expected().items():
                if found[name] != value:
                    raise Failure(f"{engine.name} has {name} {found[name]}, not {value}")
        if self._server:
            self._check_pool(self._server.pool())

    def _check_pool(self, pool: Figures) -> None:
        # A packed page's slot is a little larger than a plain page.
        if (pool["page_bytes"] > self._page_bytes) != self._setup.packed:
            kind = "packed" if self._setup.packed else "plain"
            raise Failure(f"the server's pages of {pool['page_bytes']} bytes are not {kind}")
        if not self._setup.packed and pool["pages"] != self._setup.host_pages:
            raise Failure(f"the server has {pool['pages']} pages, not {self._setup.host_pages}")

    def kill_engines(self) -> None:
        while self.engines:
            self.engines.pop().kill()

    def clear(self) -> None:
        for engine in self.engines:
            engine.clear()
        if self._server:
            self._server.clear()

    def close(self) -> None:
        self.kill_engines()
        if self._server:
            self._server.close()
            self._server = None
