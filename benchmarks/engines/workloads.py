"""What is measured on one deployment, whatever its engine.

A workload yields after each round, so that the sides of a case can take turns, and returns its
figures. It raises Failure if the hits that it is about did not happen.
"""

import statistics
import time
from collections import Counter
from collections.abc import Generator, Sequence

from harness import Failure, Figures
from interfaces import Answer, Deployment, Engine
from load import Request, make_prompt, play

Rounds = Generator[None, None, Figures]

RESTART_PROMPTS = 3
_TRACE_ROUNDS = 5
_CHECKED_TOKENS = 8


def host_hits(deployment: Deployment, tokens: int, rounds: int = 15) -> Rounds:
    (engine,) = deployment.engines
    prompt = make_prompt(f"host hit of {tokens}", tokens)
    miss = engine.complete(prompt)
    reference = engine.complete_exactly(prompt, _CHECKED_TOKENS)
    device_hit = engine.complete(prompt)
    before, answers = engine.counters(), []
    for _ in range(rounds):
        yield
        engine.forget_device_cache()
        answers.append(engine.complete(prompt))
    _check_source(engine.counters() - before, "host", rounds * tokens, deployment.token_bytes)
    # The GPU has what the last round loaded.
    if engine.complete_exactly(prompt, _CHECKED_TOKENS).reply != reference.reply:
        raise Failure("the reply after a host hit is not that after a device hit")
    return _ttft(answers) | {
        "miss_ms": round(miss.ttft_ms, 2),
        "device_hit_ms": round(device_hit.ttft_ms, 2),
    }


def restart(deployment: Deployment, tokens: int, source: str | None) -> Rounds:
    """Each prompt is timed once, since it is then on the GPU. `source` is where it must be."""
    prompts = [make_prompt(f"restart {i}", tokens) for i in range(RESTART_PROMPTS)]
    (engine,) = deployment.engines
    for prompt in prompts:
        engine.complete(prompt)
        engine.counters()
    reference = engine.complete_exactly(prompts[-1], _CHECKED_TOKENS)
    yield
    deployment.kill_engines()
    deployment.launch()
    yield
    deployment.wait_until_warm()
    (engine,) = deployment.engines
    before, answers = engine.counters(), []
    for prompt in prompts:
        yield
        answers.append(engine.complete(prompt))
        engine.counters()
    if source is None:
        if any(answer.cached for answer in answers):
            raise Failure("an engine that keeps nothing had a hit after its restart")
        return _ttft(answers)
    _check_source(engine.counters() - before, source, len(prompts) * tokens, deployment.token_bytes)

    same = engine.complete_exactly(prompts[-1], _CHECKED_TOKENS).reply == reference.reply
    if not same:
        # The new process may have tuned its kernels otherwise, and then no reply is the same.
        engine.complete(prompts[-1], salt="anew")
        anew = engine.complete_exactly(prompts[-1], _CHECKED_TOKENS, salt="anew")
        if anew.reply == reference.reply:
            raise Failure(f"the reply after a {source} hit is not that before the restart")
    return _ttft(answers) | {"reply_checked": same}


def agents(
    deployment: Deployment, trace: Sequence[Request], *, sticky: bool = False, salt: str
) -> Rounds:
    """Replicas are taken in turn, or with `sticky` each conversation stays with one."""
    engines = deployment.engines
    routed = [
        (engines[(request.conversation if sticky else i) % len(engines)], request)
        for i, request in enumerate(trace)
    ]
    size = -(-len(routed) // _TRACE_ROUNDS)
    before, answers, seconds = _total(engines), [], []
    for first in range(0, len(routed), size):
        yield
        start = time.perf_counter()
        answers += play(routed[first : first + size], tokens=4, in_flight=4, salt=salt)
        seconds.append(time.perf_counter() - start)
    moved = _total(engines) - before
    if not (moved["host"] and moved["load_bytes"]):
        raise Failure("no request had a host hit")
    tokens = sum(len(request.prompt) for request in trace)
    return {
        "value": len(trace) / sum(seconds),
        "requests": len(trace),
        "round_s": [round(s, 2) for s in seconds],
        "hit_ratio": round(sum(answer.cached for answer in answers) / tokens, 4),
        "host_hit_ratio": round(moved["host"] / tokens, 4),
        "mean_ttft_ms": round(statistics.mean(answer.ttft_ms for answer in answers), 1),
        "counters": moved,
    }


def shared_agents(
    deployment: Deployment, trace: Sequence[Request], *, sticky: bool = False, salt: str
) -> Rounds:
    """`agents`, and then the proof that a replica finds another's pages."""
    figures = yield from agents(deployment, trace, sticky=sticky, salt=salt)
    # With room to spare, no policy drops the new pages.
    deployment.clear()
    first, second = deployment.engines
    prompt = make_prompt(salt, 256)
    first.complete(prompt)
    first.counters()
    if second.complete(prompt).cached != 256:
        raise Failure("one replica did not find what the other had computed")
    return figures


def misses(deployment: Deployment, *, stores: bool, rounds: int = 6) -> Rounds:
    """An untimed round fills the host tier, so that every timed store also evicts."""
    (engine,) = deployment.engines
    count, tokens, reply = 64, 2048, 32
    before, rates = engine.counters(), []
    for number in range(1 + rounds):
        routed = [(engine, Request(i, make_prompt(f"{number} {i}", tokens))) for i in range(count)]
        yield
        start = time.perf_counter()
        answers = play(routed, reply, in_flight=8, salt="misses")
        served = sum(len(request.prompt) + reply for _, request in routed)
        rates.append(served / (time.perf_counter() - start))
        if any(answer.cached for answer in answers):
            raise Failure("a new request had a hit")
    new_bytes = (1 + rounds) * count * tokens * deployment.token_bytes
    moved = engine.counters() - before
    if moved["failed_stores"]:
        raise Failure(f"{moved['failed_stores']} stores failed")
    stored = moved["store_bytes"] / new_bytes
    if stores and stored < 0.99:
        raise Failure(f"the host tier stored only {stored:.1%} of the prompts")
    return _median(rates[1:]) | {"stored_share": round(stored, 4)}


def _total(engines: Sequence[Engine]) -> Counter[str]:
    return sum((engine.counters() for engine in engines), Counter())


def _check_source(moved: Counter[str], source: str, tokens: int, token_bytes: int) -> None:
    loaded = moved["load_bytes"] // token_bytes
    if moved[source] != tokens or loaded != tokens:
        raise Failure(
            f"of {tokens} tokens, {moved[source]} were {source} hits and {loaded} were loaded"
        )


def _ttft(answers: Sequence[Answer]) -> Figures:
    return _median([answer.ttft_ms for answer in answers])


def _median(values: Sequence[float]) -> Figures:
    return {
        "value": statistics.median(values),
        "range": [round(min(values), 2), round(max(values), 2)],
    }
