"""Prefix caching for Hugging Face `generate()`, across calls and, with a store, across restarts."""

from kvtier.transformers._prefix_cache import PrefixCache

__all__ = ["PrefixCache"]
