"""The ways in which a page can come back to vLLM, each of which must give a device hit's reply.

One request runs at a time, and both sides of a comparison compute the same tokens in the same
steps. So replies are equal to the last bit, and there is no tolerance to choose.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from harness import Failure, Figures
from interfaces import Answer
from kvtier_server import KvtierServer
from load import make_prompt
from vllm_engine import VllmEngine

PROMPT_TOKENS = 2048
# So long that the request is still running when it is to be preempted.
LONG_REPLY_TOKENS = 768
_REPLY_TOKENS = 32


class WrongReply(Failure):
    pass


@dataclass
class Rig:
    """Two replicas on a server that has a disk store."""

    server: KvtierServer
    engine: VllmEngine
    replica: VllmEngine
    speculates: bool


def host(rig: Rig) -> Figures:
    prompt, reference = _store(rig, "host")
    return _hit(rig, rig.engine, prompt, reference, "host")


def disk(rig: Rig) -> Figures:
    prompt, reference = _store(rig, "disk")
    rig.server.clear()
    return _hit(rig, rig.engine, prompt, reference, "disk")


def replica(rig: Rig) -> Figures:
    prompt, reference = _store(rig, "replica")
    try:
        return _hit(rig, rig.replica, prompt, reference, "host")
    except WrongReply as error:
        if _device_hit(rig.replica, prompt, salt="alone").reply != reference.reply:
            raise Failure(
                f"{error}; but the replicas differ even when they share no page"
            ) from None
        raise


def preemption(rig: Rig) -> Figures:
    """A request is preempted, loses its pages on the GPU, and goes on from the host's.

    It then computes its reply so far in one step, and so does the request that it is compared with.
    """
    engine, prompt, answer = rig.engine, make_prompt("preemption", PROMPT_TOKENS), Answer()
    engine.forget_device_cache()
    before = engine.counters()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.complete_exactly, prompt, LONG_REPLY_TOKENS, into=answer)
        while len(answer.tokens) < 8 and not reply.done():
            time.sleep(0.001)
        engine.post("/pause?mode=keep&clear_cache=false")
        try:
            time.sleep(1)  # for the tokens that are on their way here
            done = len(answer.tokens)
            engine.post("/reset_prefix_cache?reset_running_requests=true")
            engine.probe("wipe_cache")
        finally:
            engine.post("/resume")
        reply.result()
    moved = engine.counters() - before
    if moved["preemptions"] != 1 or not moved["load_bytes"]:
        raise Failure(f"no request was preempted and then loaded: {dict(moved)}")

    engine.complete(prompt, salt="twin")
    rest = min(_REPLY_TOKENS, LONG_REPLY_TOKENS - done)
    twin = engine.complete_exactly(prompt + answer.tokens[:done], rest, salt="twin")
    _check_same(answer.reply[done : done + rest], twin.reply)
    return {"preempted_after": done, "load_bytes": moved["load_bytes"]}


def spoilt(rig: Rig) -> Figures:
    """Passes only if `host`'s comparison fails once one page in the server is overwritten."""
    prompt, reference = _store(rig, "spoilt")
    rig.engine.probe("watch_next_load")
    _hit(rig, rig.engine, prompt, reference, "host")
    pages = rig.engine.probe("pages_of_watched_load")
    rig.server.spoil(pages[len(pages) // 2])
    try:
        _hit(rig, rig.engine, prompt, reference, "host")
    except WrongReply as error:
        return {"pages": len(pages), "noticed": str(error)}
    raise Failure("a spoilt page changed no reply, so the other scenarios prove nothing")


SCENARIOS: dict[str, Callable[[Rig], Figures]] = {
    scenario.__name__: scenario for scenario in (host, disk, replica, preemption, spoilt)
}


def _store(rig: Rig, seed: str) -> tuple[list[int], Answer]:
    prompt = make_prompt(seed, PROMPT_TOKENS)
    return prompt, _device_hit(rig.engine, prompt)


def _device_hit(engine: VllmEngine, prompt: list[int], salt: str | None = None) -> Answer:
    if engine.complete(prompt, salt=salt).cached:
        raise Failure("a new prompt had a hit")
    before = engine.counters()
    answer = engine.complete_exactly(prompt, _REPLY_TOKENS, salt=salt)
    moved = engine.counters() - before
    if not 0 < answer.cached == moved["device"]:
        raise Failure(f"the reference is no device hit: {dict(moved)}")
    return answer


def _hit(
    rig: Rig, engine: VllmEngine, prompt: list[int], reference: Answer, source: str
) -> Figures:
    engine.forget_device_cache()
    before = engine.counters()
    answer = engine.complete_exactly(prompt, _REPLY_TOKENS)
    moved = engine.counters() - before
    if not (answer.cached == moved[source] == reference.cached and moved["load_bytes"]):
        raise Failure(f"there was no {source} hit of {reference.cached} tokens: {dict(moved)}")
    if rig.speculates and not moved["draft_tokens"]:
        raise Failure("no token was drafted")
    _check_same(answer.reply, reference.reply)
    return {"distinct_tokens": len(set(answer.tokens)), "counters": moved}


def _check_same(reply: list[tuple[int, float]], reference: list[tuple[int, float]]) -> None:
    # vLLM gives -9999 for what is not finite.
    if not all(math.isfinite(logprob) and logprob > -9999 for _, logprob in reference):
        raise Failure("the model's log probabilities are not finite")
    for place, (got, wanted) in enumerate(zip(reply, reference, strict=True)):
        if got != wanted:
            raise WrongReply(f"token {place} is {got}, and after a device hit {wanted}")
