"""Workloads that look inside vLLM. The instruments cost time, so no timed case has them on."""

import time
from collections.abc import Callable, Sequence

import workloads
from harness import Failure, Figures, describe
from load import Request, make_prompt
from vllm_deployment import VllmDeployment
from workloads import Rounds

Workload = Callable[[VllmDeployment], Rounds]

_IDLE_TOKENS = 4096
_IDLE_ROUNDS = 5


def copies(deployment: VllmDeployment, trace: Sequence[Request]) -> Rounds:
    """The rates of loads and stores while the model is `busy` with the trace, and when `idle`."""
    (engine,) = deployment.engines
    engine.probe("start_copy_clock")
    try:
        yield from workloads.agents(deployment, trace, salt="copies")
    finally:
        busy = engine.probe("stop_instrument")

    deployment.clear()
    engine.probe("start_copy_clock")
    try:
        for number in range(_IDLE_ROUNDS):
            yield
            # The prompt takes one step and its reply none, so nothing runs beside the copies.
            prompt = make_prompt(f"idle {number}", _IDLE_TOKENS)
            engine.complete(prompt)
            time.sleep(0.1)
            engine.forget_device_cache()
            engine.complete(prompt)
        engine.counters()
    finally:
        idle = engine.probe("stop_instrument")

    figures = {}
    for state, directions in (("busy", busy), ("idle", idle)):
        for direction, copied in directions.items():
            if not copied:
                raise Failure(f"there was no {direction} while the model was {state}")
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
