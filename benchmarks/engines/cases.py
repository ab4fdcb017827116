"""The cases that every engine has, and the command that runs them."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, cast

import models
import workloads
from comparison import Case, D, Line, Setup, Side, plan_heats, run_heats
from deployment import ReplicaSetup
from harness import Figures, Run, add_run_flags, open_run, positive
from interfaces import PAGE_TOKENS
from load import Request, read_trace
from workloads import Rounds

_LONGEST = 32768
_TTFT_CASES = ("ttft/2048", "ttft/8192", f"ttft/{_LONGEST}")
_TTFT_PACKED = f"ttft_packed/{_LONGEST}"
_PLAIN_CASES = (*_TTFT_CASES, _TTFT_PACKED, "misses", "restart")
_REQUESTS = 1500
_SAMPLE_REQUESTS = 150

# Room for the longest prompt; on the host for all those of a restart, and the warm-ups.
_PAGES = _LONGEST // PAGE_TOKENS
LONG: Figures = {
    "device_pages": _PAGES + 256,
    "host_pages": workloads.RESTART_PROMPTS * _PAGES + 1280,
}
SINGLE: Figures = {"device_pages": 1000, "host_pages": 2000}
_PAIR = {"device_pages": 1000, "host_pages": 3000, "replicas": 2}

Workload = Callable[[D], Rounds]


@dataclass(frozen=True)
class Contest(Generic[D]):
    """An engine's tiers, by the names that `setup` takes. The best of several is the baseline."""

    engine: str
    setup: Callable[..., Setup[D]]
    """Takes a tier, and the sizes of a ReplicaSetup."""
    kvtier: str
    """For one engine that is not restarted."""
    own: Sequence[str]
    """The first is the engine's default."""
    disks: Sequence[str]
    policies: Sequence[str]
    extend: Callable[[Workload[D], Workload[D], str], Workload[D]] = lambda timed, *_: timed
    """May add to a workload. It also gets a short sample of it, and a name for files."""


def make_case(name: str, contest: Contest[D], trace: Sequence[Request]) -> Case[D]:
    long, single, pair = (partial(contest.setup, **sizes) for sizes in (LONG, SINGLE, _PAIR))
    title, slug = f"{contest.engine}/{name}", name.replace("/", "-")

    def side(where: Setup[D], workload: Workload[D], sample: Workload[D]) -> Side[D]:
        return Side(where, contest.extend(workload, sample, slug))

    def tiers(baselines: Sequence[str]) -> list[tuple[str, str]]:
        return [("kvtier", contest.kvtier), *((tier, tier) for tier in baselines)]

    if name in (*_TTFT_CASES, _TTFT_PACKED):
        hits = partial(workloads.host_hits, tokens=int(name.split("/")[1]))
        few = partial(hits, rounds=3)
        own = contest.own[:1] if name == _TTFT_PACKED else contest.own
        sides = {label: side(long(tier), hits, few) for label, tier in tiers(own)}
        if name != _TTFT_PACKED:
            return Case(title, sides, [Line(title, "ms", own)])
        lines = [
            Line(title, "ms", own, side="packed"),
            Line(f"{title}/plain", "ms", ["kvtier"], side="packed"),
        ]
        return Case(title, sides | {"packed": _packed(sides["kvtier"])}, lines)

    if name == "misses":
        sides = {}
        for label, tier in tiers(["none"]):
            misses = partial(workloads.misses, stores=tier != "none")
            sides[label] = side(long(tier), misses, partial(misses, rounds=1))
        return Case(title, sides, [Line(title, "tokens/s", ["none"])])

    if name == "restart":
        restart, default = partial(workloads.restart, tokens=_LONGEST), contest.own[0]
        hits = partial(workloads.host_hits, tokens=_LONGEST, rounds=3)
        sides = {
            "kvtier": side(long("server"), partial(restart, source="host"), hits),
            default: Side(long(default), partial(restart, source=None)),
            **{tier: Side(long(tier), partial(restart, source="disk")) for tier in contest.disks},
        }
        lines = [Line(title, "ms", [default]), Line(f"{title}/disk", "ms", contest.disks)]
        return Case(title, sides, lines)

    sticky, policies = name == "replicas/sticky", contest.policies
    agents = partial(workloads.agents, trace=trace, sticky=sticky, salt=slug)
    sample = partial(agents, trace=trace[:_SAMPLE_REQUESTS], salt="profile")
    if name == "agents":
        sides = {label: side(single(tier), agents, sample) for label, tier in tiers(policies)}
    else:
        shared = partial(workloads.shared_agents, trace=trace, sticky=sticky, salt=slug)
        sides = {"kvtier": side(pair("server"), shared, sample)}
        sides |= {policy: side(pair(policy), agents, sample) for policy in policies}
    return Case(title, sides, [Line(title, "requests/s", policies)])


def beside_packed(case: Case[D]) -> Case[D]:
    """Adds kvtier with packed pages as a side, and its lines against kvtier with plain ones."""
    if "packed" in case.sides:
        return case
    # Lines that differ only in their baselines would repeat each other.
    firsts = {line.part: line for line in reversed(case.lines)}
    lines = [
        replace(line, name=f"{line.name}/packed", baselines=["kvtier"], side="packed")
        for line in reversed(firsts.values())
    ]
    sides = {**case.sides, "packed": _packed(case.sides["kvtier"])}
    return Case(case.name, sides, [*case.lines, *lines])


def _packed(side: Side[D]) -> Side[D]:
    return Side(replace(cast("ReplicaSetup[D]", side.setup), packed=True), side.workload)


class Command:
    """The engine may have cases of its own, and adds `--policies` and more to `parser`."""

    def __init__(
        self, description: str, own_cases: Sequence[str] = (), own_trace_cases: Sequence[str] = ()
    ) -> None:
        # In the order of running. A learnt policy must be untaught when a timed trace begins.
        self._trace_cases = ("agents", *own_trace_cases, "replicas", "replicas/sticky")
        self._cases = (*_PLAIN_CASES, *own_cases, *self._trace_cases)
        self.parser = argparse.ArgumentParser(description=description)
        add = self.parser.add_argument
        add_run_flags(self.parser)
        add(
            "--cases",
            nargs="+",
            choices=["ttft", *self._cases],
            default=self._cases,
            metavar="CASE",
            help=f"of ttft (all three), {', '.join(self._cases)} (default: all)",
        )
        add("--trace", type=Path, help=f"the agent trace, for {', '.join(self._trace_cases)}")
        add("--engines", type=positive, default=3, help="how many fit on the GPU (default: 3)")
        add("--requests", type=positive, help=f"of the trace, for a trial (default: {_REQUESTS})")
        add("--packed", action="store_true", help="adds CASE/packed: packed pages against plain")
        add("--model", choices=["8b", "tiny"], default="8b", help="tiny is for a trial")

    def run(
        self,
        args: argparse.Namespace,
        make: Callable[[str, Run, argparse.Namespace, Sequence[Request]], Case[D]],
        context: Figures,
    ) -> int:
        """Returns the exit status. `context` goes into every line."""
        chosen = {*args.cases, *(_TTFT_CASES if "ttft" in args.cases else ())}
        names = [name for name in self._cases if name in chosen]
        plays_trace = any(name in self._trace_cases for name in names)
        if plays_trace and not args.trace:
            self.parser.error(f"{', '.join(self._trace_cases)} need --trace")
        for flag in ("trace", "requests", "policies"):
            if getattr(args, flag) and not plays_trace:
                self.parser.error(f"--{flag} is given, but none of the cases plays the trace")

        with open_run(args) as run:
            try:
                trace = read_trace(args.trace, args.requests or _REQUESTS) if plays_trace else []
                made = [make(name, run, args, trace) for name in names]
                if args.packed:
                    made = [beside_packed(case) for case in made]
                heats = plan_heats(made, args.engines)
            except (OSError, ValueError) as error:
                self.parser.error(str(error))
            models.write_models(run.scratch / "models")
            run_heats(run, heats, {"model": args.model} | context)
        return int(run.failed)
