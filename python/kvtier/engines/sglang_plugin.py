"""SGLang's entry point. docs/sglang.md says how to turn it on."""

from kvtier.engines.sglang._hooks import register
from kvtier.engines.sglang._interface import TESTED_VERSIONS

__all__ = ["TESTED_VERSIONS", "register"]
