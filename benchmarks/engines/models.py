"""The config.json of each model. None has weights: the engine draws them."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_LLAMA_8B: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 65536,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
_TINY = _LLAMA_8B | {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}

MODELS: dict[str, Config] = {
    "8b": _LLAMA_8B,
    "tiny": _TINY,
    "window": _TINY
    | {
        "architectures": ["MistralForCausalLM"],
        "model_type": "ministral",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 128,
    },
    # Windows in every other layer, for SGLang, whose Mistral has none.
    "gemma": _TINY
    | {
        "architectures": ["Gemma2ForCausalLM"],
        "model_type": "gemma2",
        "hidden_act": "gelu_pytorch_tanh",
        "final_logit_softcapping": None,
        "sliding_window": 128,
        "tie_word_embeddings": True,
    },
    "mla": _TINY
    | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "first_k_dense_replace": 4,  # no experts
        "moe_layer_freq": 1,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "convolution": _TINY
    | {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"] * 2,
        "conv_dim": 512,
        "block_dim": 512,
    },
    "mamba": _TINY
    | {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "attention_multiplier": 128**-0.5,
        # The defaults of transformers, which are not SGLang's.
        **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 16,
        "mamba_d_head": 64,
        "mamba_d_state": 64,
        "mamba_chunk_size": 64,
    },
}


def token_bytes(model: str) -> int:
    """Of a Llama's keys and values, in 16 bits."""
    config = MODELS[model]
    return int(config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 4)


def write_models(folder: Path) -> None:
    """Before any engine starts: kvtier does not share the pages of a model that changes."""
    for name, config in MODELS.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
