"""Checks in vllm serve that a reply does not depend on the tier that its prompt came from."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import models
from harness import Run, add_run_flags, describe, open_run, positive
from kvtier_server import KvtierServer
from vllm_deployment import shared_transfer
from vllm_engine import VllmEngine, add_engine_flags, engine_flags
from vllm_scenarios import PROMPT_TOKENS, SCENARIOS, Rig

_HOST_BYTES = 512 << 20
_FLAGS = (
    "--block-size=16",
    f"--max-model-len={2 * PROMPT_TOKENS}",
    f"--kv-cache-memory-bytes={128 << 20}",
)
# One token of a small vocabulary nearly always has a match in the prompt.
_NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


@dataclass(frozen=True)
class Variant:
    model: str
    flags: tuple[str, ...] = ()
    speculates: bool = False


VARIANTS = {
    "gqa": Variant("tiny"),
    "fp8": Variant("tiny", ("--kv-cache-dtype=fp8",)),
    "window": Variant("window"),
    "ngram": Variant("tiny", ("--speculative-config", json.dumps(_NGRAM)), speculates=True),
    "mla": Variant("mla", ("--attention-backend=TRITON_MLA",)),
    "convolution": Variant("convolution", ("--enable-prefix-caching",)),
    "mamba": Variant("mamba", ("--enable-prefix-caching",)),
}


def check(run: Run, name: str, common_flags: Sequence[str]) -> None:
    """Writes a line for the start, and if that succeeds one for each scenario."""
    with contextlib.ExitStack() as stack:
        try:
            rig = _start(run, name, common_flags, stack)
            run.report({"check": f"vllm/{name}/start", **rig.engine.probe("describe_engine")})
        except Exception as error:
            run.report({"check": f"vllm/{name}/start", "error": describe(error)})
            return
        for title, scenario in SCENARIOS.items():
            try:
                figures = scenario(rig)
            except Exception as error:
                figures = {"error": describe(error)}
            run.report({"check": f"vllm/{name}/{title}", **figures})


def _start(run: Run, name: str, common_flags: Sequence[str], stack: contextlib.ExitStack) -> Rig:
    variant = VARIANTS[name]
    store = f"{(run.scratch / name).as_uri()}?size={2 * _HOST_BYTES}"
    server = KvtierServer(run, name, _HOST_BYTES, [store])
    stack.callback(server.close)
    server.wait_until_ready()
    flags, transfer = (*_FLAGS, *variant.flags, *common_flags), shared_transfer(server)
    engines = []
    for replica in range(2):
        engines.append(VllmEngine(run, f"{name}-{replica}", variant.model, flags, transfer))
        stack.callback(engines[-1].kill)
    for engine in engines:
        engine.wait_until_warm(PROMPT_TOKENS)
    return Rig(server, engines[0], engines[1], variant.speculates)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    add = parser.add_argument
    add("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="(default: all)")
    add("--at-once", type=positive, default=len(VARIANTS), help="variants, of two engines each")
    add_engine_flags(parser)
    args = parser.parse_args()

    with open_run(args) as run, ThreadPoolExecutor(args.at_once) as pool:
        models.write_models(run.scratch / "models")
        flags = engine_flags(args)
        list(pool.map(lambda name: check(run, name, flags), dict.fromkeys(args.variants)))
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
