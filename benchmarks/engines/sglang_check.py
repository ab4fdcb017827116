"""Checks in SGLang's server that a reply does not depend on the tier that its prompt came from."""

import sys
from collections.abc import Sequence

from checks import Variant, make_parser, run_checks
from harness import Run
from kvtier_server import KvtierServer
from scenarios import DEVICE_PROMPTS, PROMPT_TOKENS, crowded, disk, host, replica, spoilt
from sglang_engine import SglangEngine

_FLAGS = (
    f"--context-length={2 * PROMPT_TOKENS}",
    f"--max-total-tokens={DEVICE_PROMPTS * PROMPT_TOKENS}",
)
# Without a number, the states take a share of all free memory.
_STATES = ("--max-mamba-cache-size=128",)

VARIANTS = {
    "gqa": Variant("tiny"),
    "write_back": Variant("tiny", ("--hicache-write-policy=write_back",), writes_back=True),
    "window": Variant("gemma", ("--attention-backend=triton",)),
    "mla": Variant("mla", ("--attention-backend=triton",)),
    "mamba": Variant("mamba", _STATES),
}


def main() -> int:
    parser = make_parser(__doc__, VARIANTS)
    parser.add_argument("sglang_flags", nargs="*", help="after --, flags for every SGLang server")
    args = parser.parse_args()

    def start(
        run: Run, name: str, model: str, flags: Sequence[str], server: KvtierServer
    ) -> SglangEngine:
        return SglangEngine(run, name, model, (*_FLAGS, *flags, *args.sglang_flags), server)

    return run_checks(args, "sglang", VARIANTS, start, (host, disk, replica, crowded, spoilt))


if __name__ == "__main__":
    sys.exit(main())
