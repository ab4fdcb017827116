"""The command of a reply check: each scenario on each variant, whatever the engine."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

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
    writes_back: bool = False
    is_bf16: bool = True
    packed: bool = False


def make_parser(description: str, variants: Mapping[str, Variant]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add_run_flags(parser)
    add = parser.add_argument
    add("--variants", nargs="+", choices=variants, default=list(variants), help="(default: all)")
    add("--at-once", type=positive, default=len(variants), help="variants, of two engines each")
    add("--packed", action="store_true", help="adds VARIANT-packed for those with bf16 KV")
    return parser


def run_checks(
    args: argparse.Namespace,
    title: str,
    variants: Mapping[str, Variant],
    start: StartEngine,
    scenarios: Sequence[Scenario],
) -> int:
    """Writes a line for a variant's start, and if that succeeds one for each scenario."""

    chosen = {name: variants[name] for name in args.variants}
    if args.packed:
        packable = {name: variant for name, variant in chosen.items() if variant.is_bf16}
        if not packable:
            sys.exit("--packed is given, but none of the variants has bf16 KV")
        chosen |= {f"{name}-packed": replace(each, packed=True) for name, each in packable.items()}

    def check(name: str) -> None:
        with contextlib.ExitStack() as stack:
            line = {"check": f"{title}/{name}/start"}
            try:
                rig = _start_rig(run, name, chosen[name], start, stack)
                slot = {"server_page_bytes": rig.server.pool()["page_bytes"]}
                run.report(line | rig.engine.probe("describe_engine") | slot)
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
        list(pool.map(check, chosen))
    return int(run.failed)


def _start_rig(
    run: Run, name: str, variant: Variant, start: StartEngine, stack: contextlib.ExitStack
) -> Rig:
    store = f"{(run.scratch / name).as_uri()}?size={2 * _HOST_BYTES}"
    server = KvtierServer(run, name, _HOST_BYTES, [store], packed=variant.packed)
    stack.callback(server.close)
    server.wait_until_ready()
    engines = []
    for replica in range(2):
        engines.append(start(run, f"{name}-{replica}", variant.model, variant.flags, server))
        stack.callback(engines[-1].kill)
    for engine in engines:
        engine.wait_until_warm(PROMPT_TOKENS)
    return Rig(server, engines[0], engines[1], variant.speculates, variant.writes_back)
