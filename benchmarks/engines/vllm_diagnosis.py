"""Workloads that look inside vLLM. The instruments cost time, so no timed case has them on."""

import time
from collections.abc import Callable, Generator, Sequence
from itertools import count

import workloads
from harness import Failure, Figures, describe
from load import Request, make_prompt, play
from vllm_deployment import VllmDeployment
from vllm_engine import VllmEngine
from workloads import Rounds

Workload = Callable[[VllmDeployment], Rounds]

_HIT_TOKENS = 4096
_STEP_TOKENS = 8192
_PREFILL_HITS = 4
_ROUNDS = 5


def copies(deployment: VllmDeployment, trace: Sequence[Request]) -> Rounds:
    """The rates of loads and stores while the model is `busy` with the trace, and when `idle`."""
    (engine,) = deployment.engines
    busy = yield from _clocked(engine, "busy", workloads.agents(deployment, trace, salt="copies"))
    deployment.clear()
    return busy | (yield from _clocked(engine, "idle", _single_requests(engine)))


def prefill_copies(deployment: VllmDeployment) -> Rounds:
    """The rates beside the longest kernels: those of steps that take all the tokens they may."""
    (engine,) = deployment.engines
    known = [make_prompt(f"known {number}", _HIT_TOKENS) for number in range(_PREFILL_HITS)]
    for prompt in known:
        engine.complete(prompt)
    return (yield from _clocked(engine, "prefill", _hits_among_misses(engine, known)))


def _single_requests(engine: VllmEngine) -> Generator[None, None, None]:
    for number in range(_ROUNDS):
        yield
        # The prompt takes one step and its reply none, so nothing runs beside the copies.
        prompt = make_prompt(f"idle {number}", _HIT_TOKENS)
        engine.complete(prompt)
        time.sleep(0.1)
        engine.forget_device_cache()
        engine.complete(prompt)


def _hits_among_misses(
    engine: VllmEngine, known: Sequence[list[int]]
) -> Generator[None, None, None]:
    for number in range(_ROUNDS):
        yield
        engine.forget_device_cache()
        new = (make_prompt(f"new {number} {i}", _STEP_TOKENS) for i in count())
        prompts = [next(new), *(prompt for hit in known for prompt in (next(new), hit)), next(new)]
        routed = [(engine, Request(i, prompt)) for i, prompt in enumerate(prompts)]
        play(routed, tokens=1, in_flight=4, salt=None)


def _clocked(engine: VllmEngine, state: str, work: Generator[None, None, object]) -> Rounds:
    engine.counters()
    engine.probe("start_copy_clock")
    try:
        yield from work
        engine.counters()
    finally:
        directions = engine.probe("stop_instrument")
    figures = {}
    for direction, copied in directions.items():
        if not copied:
            raise Failure(f"there was no {direction} in the state {state}")
        figures[f"{direction}/{state}"] = {"value": copied["gb_per_s"], **copied}
    return figures


def then_profiled(workload: Workload, sample: Workload, name: str) -> Workload:
    """After `workload`, plays `sample` once for the connector's share, and once under cProfile."""

    def both(deployment: VllmDeployment) -> Rounds:
        figures = yield from workload(deployment)
        yield
        try:
            figures["profile"] = _play_under(deployment, sample, "start_connector_clock")
            _play_under(deployment, sample, "start_function_profile", name)
        except Exception as error:  # the timed figures stand
            deployment.run.report({"profile": name, "error": describe(error)})
        return figures

    return both


def _play_under(
    deployment: VllmDeployment, sample: Workload, start: str, file: str | None = None
) -> list[Figures]:
    deployment.clear()
    for engine in deployment.engines:
        engine.probe(start)
    readings = []
    try:
        for _ in sample(deployment):
            pass
    finally:
        for engine in deployment.engines:
            stem = [str(deployment.run.out / f"{file}.{engine.name}")] if file else []
            readings.append(engine.probe("stop_instrument", *stem))
    return readings
