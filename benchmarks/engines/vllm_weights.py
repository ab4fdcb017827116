"""Makes vLLM's dummy loader draw the weights of weights.py."""

from typing import Any

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from weights import draw_weights


class _Loader(DummyModelLoader):
    # Layers derive other tensors from their weights after this, so a later draw would not do.
    def load_weights(self, model: Any, model_config: Any) -> None:
        draw_weights(model)


def replace_dummy_loader() -> None:
    register_model_loader("dummy")(_Loader)
