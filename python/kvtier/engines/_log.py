"""kvtier's lines in an engine's log."""

import logging
from collections.abc import Mapping

from kvtier.engines._fingerprint import digest_of

_LOGGER = logging.getLogger("kvtier")


def _sign(record: logging.LogRecord) -> bool:
    if "kvtier" not in str(record.msg).lower():
        record.msg = f"kvtier: {record.msg}"
    return True


def sign_lines() -> None:
    """No engine's format shows the logger's name."""
    _LOGGER.addFilter(_sign)


def log_through(engine: logging.Logger) -> None:
    """Takes its handlers and level, unless the program has given kvtier's lines a place."""
    if not _LOGGER.hasHandlers() and engine.handlers:
        _LOGGER.setLevel(_LOGGER.level or engine.level)
        for handler in engine.handlers:
            _LOGGER.addHandler(handler)


def short_digest(value: object) -> str:
    return digest_of(value).hex()[:8]


def log_namespace(parts: Mapping[str, object]) -> None:
    """For comparing two engines. It logs only digests, since a value may hold a password."""
    listed = " ".join(f"{name}={short_digest(part)}" for name, part in parts.items())
    _LOGGER.info("kvtier's namespace has the parts %s", listed)
