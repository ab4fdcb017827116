"""Measures kvtier inside vllm serve, against vLLM's own host tier. README.md has the method."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import models
import workloads
from comparison import Case, Line, Side, plan_heats, run_heats
from harness import Run, add_run_flags, open_run, positive
from interfaces import PAGE_TOKENS
from load import Request, read_trace
from vllm_deployment import VllmDeployment, VllmSetup
from vllm_diagnosis import Workload, copies, then_profiled
from vllm_engine import add_engine_flags, engine_flags

_LONGEST = 32768
_TTFT_CASES = ("ttft/2048", "ttft/8192", f"ttft/{_LONGEST}")
_TRACE_CASES = ("agents", "copies", "replicas", "replicas/sticky")
# In the order in which they run. A learnt policy must be untaught when a timed trace begins.
CASES = (*_TTFT_CASES, "misses", "restart", *_TRACE_CASES)
_POLICIES = ("lru", "arc")
_REQUESTS = 1500
_COPIES_REQUESTS = 250
_PROFILE_REQUESTS = 150


def make_case(
    name: str, run: Run, args: argparse.Namespace, trace: Sequence[Request]
) -> Case[VllmDeployment]:
    setup = partial(VllmSetup, run, args.model, engine_flags(args))
    # Room for the longest prompt; on the host for all those of a restart, and the warm-ups.
    pages = _LONGEST // PAGE_TOKENS
    long = partial(
        setup, device_pages=pages + 256, host_pages=workloads.RESTART_PROMPTS * pages + 1280
    )
    single = partial(setup, device_pages=1000, host_pages=2000)
    pair = partial(setup, device_pages=1000, host_pages=3000, replicas=2)
    policies, title = args.policies or _POLICIES, f"vllm/{name}"
    slug = name.replace("/", "-")

    def side(where: VllmSetup, workload: Workload, sample: Workload) -> Side[VllmDeployment]:
        if args.profile:
            workload = then_profiled(workload, sample, slug)
        return Side(where, workload)

    if name in _TTFT_CASES:
        hits = partial(workloads.host_hits, tokens=int(name.removeprefix("ttft/")))
        sides = {t: side(long(t), hits, partial(hits, rounds=3)) for t in ("kvtier", "vllm")}
        return Case(title, sides, [Line(title, "ms", ["vllm"])])

    if name == "misses":
        sides = {}
        for tier in ("kvtier", "none"):
            misses = partial(workloads.misses, stores=tier != "none")
            sides[tier] = side(long(tier), misses, partial(misses, rounds=1))
        return Case(title, sides, [Line(title, "tokens/s", ["none"])])

    if name == "restart":
        restart = partial(workloads.restart, tokens=_LONGEST)
        hits = partial(workloads.host_hits, tokens=_LONGEST, rounds=3)
        sides = {
            "kvtier": side(long("server"), partial(restart, source="host"), hits),
            "vllm": Side(long("vllm"), partial(restart, source=None)),
            "disk": Side(long("disk"), partial(restart, source="disk")),
        }
        lines = [Line(title, "ms", ["vllm"]), Line(f"{title}/disk", "ms", ["disk"])]
        return Case(title, sides, lines)

    if name == "copies":
        timed = partial(copies, trace=trace[:_COPIES_REQUESTS])
        sides = {
            "kvtier": Side(single("kvtier"), timed),
            "vllm": Side(single(policies[0]), timed),
        }
        parts = [f"{way}/{state}" for way in ("load", "store") for state in ("busy", "idle")]
        lines = [Line(f"{title}/{part}", "GB/s", ["vllm"], part) for part in parts]
        return Case(title, sides, lines)

    sticky = name == "replicas/sticky"
    agents = partial(workloads.agents, trace=trace, sticky=sticky, salt=slug)
    sample = partial(agents, trace=trace[:_PROFILE_REQUESTS], salt="profile")
    if name == "agents":
        sides = {tier: side(single(tier), agents, sample) for tier in ("kvtier", *policies)}
    else:
        shared = partial(workloads.shared_agents, trace=trace, sticky=sticky, salt=slug)
        sides = {"kvtier": side(pair("server"), shared, sample)}
        sides |= {policy: side(pair(policy), agents, sample) for policy in policies}
    return Case(title, sides, [Line(title, "requests/s", policies)])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_run_flags(parser)
    add(
        "--cases",
        nargs="+",
        choices=["ttft", *CASES],
        default=CASES,
        metavar="CASE",
        help=f"of ttft (all three), {', '.join(CASES)} (default: all)",
    )
    add("--trace", type=Path, help=f"the agent trace, for {', '.join(_TRACE_CASES)}")
    add("--engines", type=positive, default=3, help="how many fit on the GPU (default: 3)")
    add("--profile", action="store_true", help="after each case, profiles a sample of it")
    add("--policies", nargs="+", choices=_POLICIES, help="vLLM's that are tried (default: both)")
    add("--requests", type=positive, help=f"of the trace, for a trial (default: {_REQUESTS})")
    add("--model", choices=["8b", "tiny"], default="8b", help="tiny is for a trial")
    add_engine_flags(parser)
    return parser


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    chosen = {*args.cases, *(_TTFT_CASES if "ttft" in args.cases else ())}
    names = [name for name in CASES if name in chosen]
    plays_trace = any(name in _TRACE_CASES for name in names)
    if plays_trace and not args.trace:
        parser.error(f"{', '.join(_TRACE_CASES)} need --trace")
    for flag in ("trace", "requests", "policies"):
        if getattr(args, flag) and not plays_trace:
            parser.error(f"--{flag} is given, but none of the cases plays the trace")
    if args.profile and names == ["copies"]:
        parser.error("--profile is given, but copies has no profile")

    with open_run(args) as run:
        try:
            trace = read_trace(args.trace, args.requests or _REQUESTS) if plays_trace else []
            heats = plan_heats([make_case(name, run, args, trace) for name in names], args.engines)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        models.write_models(run.scratch / "models")
        context = {"model": args.model, "compiled": not args.no_compile, "flags": args.vllm_flags}
        run_heats(run, heats, context)
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
