"""The ways in which a page can come back, each of which must give a device hit's reply.

One request runs at a time, and both sides of a comparison compute the same tokens in the same
steps. So replies are equal to the last bit, and there is no tolerance to choose.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from harness import Failure, Figures
from http_engine import HttpEngine
from interfaces import Answer
from kvtier_server import KvtierServer
from load import make_prompt

PROMPT_TOKENS = 2048
DEVICE_PROMPTS = 8
REPLY_TOKENS = 32


class WrongReply(Failure):
    pass


@dataclass
class Rig:
    """Two replicas on a server that has a disk store."""

    server: KvtierServer
    engine: HttpEngine
    replica: HttpEngine
    speculates: bool
    writes_back: bool


Scenario = Callable[[Rig], Figures]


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


def crowded(rig: Rig) -> Figures:
    """More prompts than the GPU holds, so that its pages are reused while copies run."""
    engine = rig.engine
    prompts = [make_prompt(f"crowded {i}", PROMPT_TOKENS) for i in range(DEVICE_PROMPTS + 2)]
    before, references = engine.counters(), []
    for prompt in prompts:
        engine.complete(prompt)
        references.append(engine.complete_exactly(prompt, REPLY_TOKENS))
    for prompt, reference in zip(prompts, references, strict=True):
        answer = engine.complete_exactly(prompt, REPLY_TOKENS)
        if not 0 < answer.cached == reference.cached:
            raise Failure(f"a hit of {answer.cached} tokens, and before of {reference.cached}")
        check_same(answer.reply, reference.reply)
    moved = engine.counters() - before
    if moved["host"] < PROMPT_TOKENS:
        raise Failure(f"the prompts stayed on the GPU: {dict(moved)}")
    return {"counters": moved}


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


def _store(rig: Rig, seed: str) -> tuple[list[int], Answer]:
    prompt = make_prompt(seed, PROMPT_TOKENS)
    reference = _device_hit(rig.engine, prompt)
    if rig.writes_back:
        rig.engine.forget_device_cache()
        rig.engine.counters()
    return prompt, reference


def _device_hit(engine: HttpEngine, prompt: list[int], salt: str | None = None) -> Answer:
    if engine.complete(prompt, salt=salt).cached:
        raise Failure("a new prompt had a hit")
    before = engine.counters()
    answer = engine.complete_exactly(prompt, REPLY_TOKENS, salt=salt)
    moved = engine.counters() - before
    if not 0 < answer.cached == moved["device"]:
        raise Failure(f"the reference is no device hit: {dict(moved)}")
    return answer


def _hit(
    rig: Rig, engine: HttpEngine, prompt: list[int], reference: Answer, source: str
) -> Figures:
    engine.forget_device_cache()
    before = engine.counters()
    answer = engine.complete_exactly(prompt, REPLY_TOKENS)
    moved = engine.counters() - before
    if not (answer.cached == moved[source] == reference.cached and moved["load_bytes"]):
        raise Failure(f"there was no {source} hit of {reference.cached} tokens: {dict(moved)}")
    if rig.speculates and not moved["draft_tokens"]:
        raise Failure("no token was drafted")
    check_same(answer.reply, reference.reply)
    return {"distinct_tokens": len(set(answer.tokens)), "counters": moved}


def check_same(reply: list[tuple[int, float]], reference: list[tuple[int, float]]) -> None:
    # vLLM gives -9999 for what is not finite.
    if not all(math.isfinite(logprob) and logprob > -9999 for _, logprob in reference):
        raise Failure("the model's log probabilities are not finite")
    for place, (got, wanted) in enumerate(zip(reply, reference, strict=True)):
        if got != wanted:
            raise WrongReply(f"token {place} is {got}, and after a device hit {wanted}")
