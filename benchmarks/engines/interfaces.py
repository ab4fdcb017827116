"""What the workloads need of a serving engine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

PAGE_TOKENS = 16


@dataclass
class Answer:
    ttft_ms: float = 0.0
    cached: int = 0
    """The prompt's tokens that were found in any tier."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def reply(self) -> list[tuple[int, float]]:
        return list(zip(self.tokens, self.logprobs, strict=True))


class Engine(Protocol):
    def complete(self, prompt: list[int], tokens: int = 1, *, salt: str | None = None) -> Answer:
        """Greedy, and without the reply. Requests with different salts share no page."""

    def complete_exactly(
        self, prompt: list[int], tokens: int, *, salt: str | None = None
    ) -> Answer:
        """The same, with the tokens and their log probabilities."""

    def forget_device_cache(self) -> None:
        """Also overwrites the KV, which could otherwise hide a load that copied nothing."""

    def counters(self) -> Counter[str]:
        """Waits until the tiers have ended their writes.

        The totals include the tokens of hits on the `device`, `host` and `disk`, and `load_bytes`
        and `store_bytes`. If those count stores that were only begun, there is `failed_stores`.
        """


class Deployment(Protocol):
    """One engine or several replicas, and their host tier."""

    @property
    def engines(self) -> Sequence[Engine]: ...

    @property
    def token_bytes(self) -> int: ...

    def launch(self) -> None:
        """Does not wait, so that deployments start together."""

    def wait_until_warm(self) -> None: ...

    def kill_engines(self) -> None:
        """Leaves a kvtier server and a disk tier as they are."""

    def clear(self) -> None:
        """Empties the device's and the host's caches."""

    def close(self) -> None: ...
