"""Checks in vllm serve that a reply does not depend on the tier that its prompt came from."""

import json
import sys
from collections.abc import Sequence

from checks import Variant, make_parser, run_checks
from harness import Run
from kvtier_server import KvtierServer
from scenarios import PROMPT_TOKENS, disk, host, replica, spoilt
from vllm_deployment import shared_transfer
from vllm_engine import VllmEngine, add_engine_flags, engine_flags
from vllm_preemption import preemption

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

VARIANTS = {
    "gqa": Variant("tiny"),
    "fp8": Variant("tiny", ("--kv-cache-dtype=fp8",), is_bf16=False),
    "window": Variant("window"),
    "ngram": Variant("tiny", ("--speculative-config", json.dumps(_NGRAM)), speculates=True),
    "mla": Variant("mla", ("--attention-backend=TRITON_MLA",)),
    "convolution": Variant("convolution", ("--enable-prefix-caching",)),
    "mamba": Variant("mamba", ("--enable-prefix-caching",)),
}


def main() -> int:
    parser = make_parser(__doc__, VARIANTS)
    add_engine_flags(parser)
    args = parser.parse_args()

    def start(
        run: Run, name: str, model: str, flags: Sequence[str], server: KvtierServer
    ) -> VllmEngine:
        flags = (*_FLAGS, *flags, *engine_flags(args))
        return VllmEngine(run, name, model, flags, shared_transfer(server))

    return run_checks(args, "vllm", VARIANTS, start, (host, disk, replica, preemption, spoilt))


if __name__ == "__main__":
    sys.exit(main())
