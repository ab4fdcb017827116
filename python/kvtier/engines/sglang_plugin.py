"""SGLang's entry point. docs/engines.md says how to turn it on."""

from kvtier.engines.sglang._hooks import TESTED_VERSIONS, register

__all__ = ["TESTED_VERSIONS", "register"]
