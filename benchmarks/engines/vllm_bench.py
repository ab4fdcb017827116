"""Measures kvtier inside vllm serve, against vLLM's own host tier. README.md has the method."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cases
from comparison import Case, Line, Side
from deployment import ReplicaSetup
from harness import Run
from load import Request
from vllm_deployment import VllmDeployment
from vllm_diagnosis import copies, prefill_copies, then_profiled
from vllm_engine import add_engine_flags, engine_flags

_POLICIES = ("lru", "arc")
_COPIES_REQUESTS = 250


def make_case(
    name: str, run: Run, args: argparse.Namespace, trace: Sequence[Request]
) -> Case[VllmDeployment]:
    setup = partial(ReplicaSetup, VllmDeployment, run, args.model, engine_flags(args))
    policies = args.policies or _POLICIES
    if name == "copies":
        timed = partial(copies, trace=trace[:_COPIES_REQUESTS])
        kvtier, own = (Side(setup(tier, **cases.SINGLE), timed) for tier in ("kvtier", policies[0]))
        return _copies_case(name, kvtier, own, ["busy", "idle"])
    if name == "copies/prefill":
        kvtier, own = (Side(setup(t, **cases.LONG), prefill_copies) for t in ("kvtier", "vllm"))
        return _copies_case(name, kvtier, own, ["prefill"])

    contest = cases.Contest[VllmDeployment]("vllm", setup, "kvtier", ["vllm"], ["disk"], policies)
    if args.profile:
        contest = replace(contest, extend=then_profiled)
    return cases.make_case(name, contest, trace)


def _copies_case(
    name: str, kvtier: Side[VllmDeployment], own: Side[VllmDeployment], states: Sequence[str]
) -> Case[VllmDeployment]:
    parts = [f"{way}/{state}" for way in ("load", "store") for state in states]
    lines = [Line(f"vllm/copies/{part}", "GB/s", ["vllm"], part) for part in parts]
    return Case(f"vllm/{name}", {"kvtier": kvtier, "vllm": own}, lines)


def main() -> int:
    command = cases.Command(__doc__, ["copies/prefill"], ["copies"])
    add = command.parser.add_argument
    add("--profile", action="store_true", help="after each case, profiles a sample of it")
    add("--policies", nargs="+", choices=_POLICIES, help="vLLM's that are tried (default: both)")
    add_engine_flags(command.parser)
    args = command.parser.parse_args()
    if args.profile and set(args.cases) <= {"copies", "copies/prefill"}:
        command.parser.error("--profile is given, but copies has no profile")
    return command.run(args, make_case, {"compiled": not args.no_compile, "flags": args.vllm_flags})


if __name__ == "__main__":
    sys.exit(main())
