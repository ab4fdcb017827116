"""Runs the sides of each case in turn, on as many engines at once as the GPU holds."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Generic, Protocol, TypeVar

from harness import Figures, Run, describe
from interfaces import Deployment
from workloads import Rounds

D = TypeVar("D", bound=Deployment)
D_co = TypeVar("D_co", bound=Deployment, covariant=True)


class Setup(Protocol[D_co]):
    """Describes a deployment. Sides with equal setups use the same one."""

    @property
    def replicas(self) -> int: ...

    def deploy(self) -> D_co: ...


@dataclass(frozen=True)
class Side(Generic[D]):
    setup: Setup[D]
    workload: Callable[[D], Rounds]


@dataclass(frozen=True)
class Line:
    """`side` against the best of `baselines`, in their figures or `part` of them."""

    name: str
    unit: str
    baselines: Sequence[str]
    part: str | None = None
    side: str = "kvtier"


@dataclass(frozen=True, eq=False)
class Case(Generic[D]):
    name: str
    sides: Mapping[str, Side[D]]
    lines: Sequence[Line]


# The labels of the sides whose engines are up together, for each of their cases.
Heat = dict[Case[D], list[str]]


def plan_heats(cases: Sequence[Case[D]], engines: int) -> list[Heat[D]]:
    """A case is split only if it alone needs more than `engines`."""

    def fits(heat: Heat[D], case: Case[D], labels: Iterable[str]) -> bool:
        setups = _setups(heat) | {case.sides[label].setup for label in labels}
        return sum(setup.replicas for setup in setups) <= engines

    heats: list[Heat[D]] = []
    for case in cases:
        whole = fits({}, case, case.sides)
        for labels in [list(case.sides)] if whole else [[label] for label in case.sides]:
            if not fits({}, case, labels):
                raise ValueError(f"{case.name} needs more than {engines} engine at once")
            heat = next((heat for heat in heats if fits(heat, case, labels)), None)
            if heat is None:
                heats.append(heat := {})
            heat.setdefault(case, []).extend(labels)
    return heats


def run_heats(run: Run, heats: Sequence[Heat[D]], context: Figures) -> None:
    """Writes each side's figures as they come, and a case's lines once it has all its sides."""
    results: dict[Case[D], dict[str, Figures]] = {}
    for heat in heats:
        with contextlib.ExitStack() as stack:
            up, errors = _start(_setups(heat), stack)
            for case, labels in heat.items():
                sides = results.setdefault(case, {})
                rounds = {label: _measure(case.sides[label], up, errors) for label in labels}
                for label, figures in take_turns(rounds):
                    sides[label] = figures
                    run.record("sides.jsonl", {"case": case.name, "side": label, **figures})
                if len(sides) == len(case.sides):
                    how = {"interleaved": len(labels) == len(sides)}
                    for line in case.lines:
                        run.report(compare(line, sides) | how | context)


def take_turns(workloads: Mapping[str, Rounds]) -> Iterable[tuple[str, Figures]]:
    """Every other round goes backwards. A side that fails does not stop the others."""
    running = dict(workloads)
    while running:
        for label in list(running):
            try:
                next(running[label])
                continue
            except StopIteration as end:
                figures = end.value
            except Exception as error:
                figures = {"error": describe(error)}
            del running[label]
            yield label, figures
        running = dict(reversed(running.items()))


def compare(line: Line, results: Mapping[str, Figures]) -> Figures:
    sides = {label: results[label] for label in (line.side, *line.baselines)}
    if errors := [f"{label}: {side['error']}" for label, side in sides.items() if "error" in side]:
        return {"case": line.name, "error": "; ".join(errors)}
    if line.part:
        sides = {label: side[line.part] for label, side in sides.items()}
    value = sides[line.side]["value"]
    labels = {sides[label]["value"]: label for label in line.baselines}
    baseline = min(labels) if line.unit == "ms" else max(labels)
    return {
        "case": line.name,
        "value": round(value, 3),
        "baseline": round(baseline, 3),
        "unit": line.unit,
        "ratio": round(value / baseline, 4),
        "against": labels[baseline],
        "sides": sides,
    }


def _setups(heat: Heat[D]) -> set[Setup[D]]:
    return {case.sides[label].setup for case, labels in heat.items() for label in labels}


def _start(
    setups: Iterable[Setup[D]], stack: contextlib.ExitStack
) -> tuple[dict[Setup[D], D], dict[Setup[D], Exception]]:
    up: dict[Setup[D], D] = {}
    errors: dict[Setup[D], Exception] = {}
    for setup in setups:
        up[setup] = setup.deploy()
        stack.callback(up[setup].close)
    for step in (methodcaller("launch"), methodcaller("wait_until_warm")):
        for setup in up.keys() - errors.keys():
            try:
                step(up[setup])
            except Exception as error:
                errors[setup] = error
                up[setup].close()
    return up, errors


def _measure(
    side: Side[D], up: Mapping[Setup[D], D], errors: Mapping[Setup[D], Exception]
) -> Rounds:
    if side.setup in errors:
        raise errors[side.setup]
    up[side.setup].clear()
    return (yield from side.workload(up[side.setup]))
