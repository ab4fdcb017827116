"""The command of a reply check: each scenario on each variant, whatever the engine."""

import argparse
import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import models
from harness import Run, add_run_flags, describe, open_run, positive
from http_engine import HttpEngine
from kvtier_server import KvtierServer
from scenarios import PROMPT_TOKENS, Rig, Scenario

_HOST_BYTES = 512 << 20

# From the engine's name, its model and the variant's flags.
StartEngine = Callable[[Run, str, str, Sequence[str], KvtierServer], HttpEngine]


@dataclass(frozen=True)
class Variant:
    model: str
    flags: tuple[str, ...] = ()
    speculates: bool = False


def make_parser(description: str, variants: Mapping[str, Variant]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add_run_flags(parser)
    add = parser.add_argument
    add("--variants", nargs="+", choices=variants, default=list(variants), help="(default: all)")
    add("--at-once", type=positive, default=len(variants), help="variants, of two engines each")
    return parser


def run_checks(
    args: argparse.Namespace,
    title: str,
    variants: Mapping[str, Variant],
    start: StartEngine,
    scenarios: Sequence[Scenario],
) -> int:
    """Writes a line for a variant's start, and if that succeeds one for each scenario."""

    def check(name: str) -> None:
        with contextlib.ExitStack() as stack:
            line = {"check": f"{title}/{name}/start"}
            try:
                rig = _start_rig(run, name, variants[name], start, stack)
                run.report(line | rig.engine.probe("describe_engine"))
            except Exception as error:
                run.report(line | {"error": describe(error)})
                return
            for scenario in scenarios:
                try:
                    figures = scenario(rig)
                except Exception as error:
                    figures = {"error": describe(error)}
                run.report({"check": f"{title}/{name}/{scenario.__name__}", **figures})

    with open_run(args) as run, ThreadPoolExecutor(args.at_once) as pool:
        models.write_models(run.scratch / "models")
        list(pool.map(check, dict.fromkeys(args.variants)))
    return int(run.failed)


def _start_rig(
    run: Run, name: str, variant: Variant, start: StartEngine, stack: contextlib.ExitStack
) -> Rig:
    store = f"{(run.scratch / name).as_uri()}?size={2 * _HOST_BYTES}"
    server = KvtierServer(run, name, _HOST_BYTES, [store])
    stack.callback(server.close)
    server.wait_until_ready()
    engines = []
    for replica in range(2):
        engines.append(start(run, f"{name}-{replica}", variant.model, variant.flags, server))
        stack.callback(engines[-1].kill)
    for engine in engines:
        engine.wait_until_warm(PROMPT_TOKENS)
    return Rig(server, engines[0], engines[1], variant.speculates)
