"""Workloads that look inside vLLM. The instruments cost time, so no timed case has them on."""

from collections.abc import Callable, Sequence

import workloads
from harness import Failure, Figures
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
        busy = engine.probe("stop_copy_clock")

    deployment.clear()
    engine.probe("start_copy_clock")
    try:
        for number in range(_IDLE_ROUNDS):
            yield
            # The prompt takes one step and its reply none, so nothing runs beside the copies.
            prompt = make_prompt(f"idle {number}", _IDLE_TOKENS)
            engine.complete(prompt)
            engine.forget_device_cache()
            engine.complete(prompt)
        engine.counters()
    finally:
        idle = engine.probe("stop_copy_clock")

    figures: Figures = {"busy": busy, "idle": idle}
    for state, directions in (("busy", busy), ("idle", idle)):
        for direction, copied in directions.items():
            if not copied:
                raise Failure(f"there was no {direction} while the model was {state}")
            figures[f"{direction}/{state}"] = copied["gb_per_s"]
    return figures


def then_profiled(workload: Workload, sample: Workload, name: str) -> Workload:
    """After `workload`, plays `sample` under cProfile, and adds each engine's `profile`."""

    def both(deployment: VllmDeployment) -> Rounds:
        figures = yield from workload(deployment)
        yield
        deployment.clear()
        for engine in deployment.engines:
            engine.probe("start_engine_profile")
        try:
            for _ in sample(deployment):
                pass
        except Failure as error:  # the timed figures stand
            figures["profile_error"] = str(error)
        figures["profile"] = [
            engine.probe("stop_engine_profile", str(deployment.run.out / f"{name}.{engine.name}"))
            for engine in deployment.engines
        ]
        return figures

    return both
