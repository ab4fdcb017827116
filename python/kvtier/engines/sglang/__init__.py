"""kvtier under SGLang's HiCache. SGLang loads it through kvtier.engines.sglang_plugin."""
