"""read_model_config against the caches that transformers makes, and against real configs."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvtier

TOKENS = 5
SMALL = {"num_hidden_layers": 7, "hidden_size": 512, "num_attention_heads": 32, "vocab_size": 64}
MLA = {"num_key_value_heads": 32, "num_attention_heads": 32}
QWEN_WINDOWS = {"use_sliding_window": True, "max_window_layers": 3}
# Each is all that its config.json says beyond SMALL, so the family's defaults decide the rest.
FAMILIES = [
    ("llama", {}),
    ("mistral", {}),
    ("mistral", {"sliding_window": None}),
    ("falcon", {}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 4}),
    ("qwen3", {"sliding_window": 64}),
    ("qwen3", QWEN_WINDOWS),
    ("qwen2_moe", QWEN_WINDOWS),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 64}),
    ("cohere2", {"sliding_window_pattern": 3}),
    ("gemma2", {}),
    ("gemma3_text", {}),
    ("gemma3n_text", {"num_hidden_layers": 12, "num_kv_shared_layers": 4}),
    ("gemma4_text", {"num_hidden_layers": 9, "num_kv_shared_layers": 2}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("gpt_oss", {}),
    ("llama4_text", {}),
    ("deepseek_v3", MLA),
    ("glm_moe_dsa", MLA | {"index_topk_freq": 3}),
    ("mamba", {}),
    ("mamba2", {"num_heads": 16}),
    ("jamba", {"attn_layer_period": 3, "attn_layer_offset": 1}),
    ("bamba", {"attn_layer_indices": [2]}),
    ("falcon_h1", {}),
    ("nemotron_h", {"hybrid_override_pattern": "M*M-MEM"}),
    ("zamba2", {"layers_block_type": ["mamba", "hybrid"] * 3 + ["mamba"]}),
    ("qwen3_next", {"full_attention_interval": 3}),
    ("kimi_linear", MLA | {"linear_attn_config": {
        "kda_layers": [1, 2, 4, 5, 7], "full_attn_layers": [3, 6], "num_heads": 4, "head_dim": 32,
        "short_conv_kernel_size": 3}}),
    ("lfm2", {"full_attn_idxs": [1, 4]}),
    ("zamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    ("modernbert-decoder", {"global_attn_every_n_layers": 4, "local_attention": 32}),
    ("dory", {"n_input_layers": 1, "n_output_layers": 2, "n_recurrent_loops": 3}),
    ("inkling_text", {"local_layer_ids": [0, 3]}),
]  # fmt: skip


def cache_of(config, monkeypatch):
    """The cache that a model without weights leaves."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="eager"
        )
    # Tensors without values can neither choose experts nor decide a branch.
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            module.forward = lambda hidden, *_, **__: hidden
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: False)
    with torch.no_grad():
        ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
        output = model.eval()(input_ids=ids, use_cache=True)
    monkeypatch.undo()
    return next(value for value in output.values() if hasattr(value, "layers"))


def kept_by(layer):
    """Bytes a token by window, and bytes of state, with vLLM's index keys and convolutions."""
    kept = {}
    if getattr(layer, "keys", None) is not None:
        token_bytes = (layer.keys.nbytes + layer.values.nbytes) // TOKENS
        for index in getattr(layer, "compressed_states", {}).values():
            token_bytes += index.shape[-1] + 4
        kept[getattr(layer, "sliding_window", None) or 0] = token_bytes
    inputs = [each[..., 1:] for each in getattr(layer, "conv_states", {}).values()]
    states = [each for each in getattr(layer, "recurrent_states", {}).values() if each is not None]
    if inputs:
        kept["state"] = sum(each.nbytes for each in inputs + states)
    return kept


def described(model):
    layers = [{} for _ in range(model.layers)]
    for group in model.groups:
        kind = "state" if group.kind == "recurrent" else group.window
        for plane in group.geometry.planes:
            kept = layers[group.layers[plane.layer]]
            kept[kind] = kept.get(kind, 0) + plane.page_bytes
    return layers


@pytest.mark.parametrize(("family", "settings"), FAMILIES, ids=[name for name, _ in FAMILIES])
def test_each_layer_keeps_what_transformers_keeps(family, settings, monkeypatch):
    written = SMALL | settings
    config = AutoConfig.for_model(family, pad_token_id=0, **written)
    expected = [kept_by(layer) for layer in cache_of(config, monkeypatch).layers]
    config.dtype = torch.bfloat16
    for source in (written | {"model_type": family}, config):
        model = kvtier.read_model_config(source, page_size=1, state_dtype=torch.float32)
        assert described(model) == expected


@pytest.mark.parametrize("family", ["rwkv", "xlstm", "zaya"])
def test_a_state_of_its_own_form_has_the_size_that_transformers_keeps(family):
    heads = {"xlstm": {"num_heads": 2, "v_dim_factor": 1.5}, "zaya": {"cca_time0": 3}}
    written = {"num_hidden_layers": 2, "hidden_size": 128, "vocab_size": 64} | heads.get(family, {})
    small = {"moe_intermediate_size": 8} if family == "zaya" else {}
    config = AutoConfig.for_model(family, pad_token_id=0, **written | small)
    with torch.no_grad():
        output = AutoModelForCausalLM.from_config(config).eval()(
            torch.ones(1, TOKENS).long(), use_cache=True
        )
    if family == "rwkv":
        parts = output.state
    elif family == "xlstm":
        parts = [part for layer in output.cache_params.rnn_state.values() for part in layer]
    else:
        layers = next(value for value in output.values() if hasattr(value, "layers")).layers
        parts = [
            states[0] for each in layers for states in (each.conv_states, each.recurrent_states)
        ]
    config.dtype = torch.float32
    state = kvtier.read_model_config(config).groups[-1]
    assert state.geometry.page_bytes == sum(part.nbytes for part in parts)


def test_options_reach_the_groups(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "gemma3_text"}))
    model = kvtier.read_model_config(tmp_path, page_size=32, ranks=2, kv_dtype="float8_e5m2")
    assert [(group.kind, group.window) for group in model.groups] == [("full", 0), ("window", 4096)]
    assert model.groups[1].geometry == kvtier.KvGeometry.mha(
        layers=6, kv_heads=2, head_dim=256, dtype=torch.float8_e5m2, page_size=32
    )


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (SMALL | {"kv_reuse_factor": 2}, {}, "kv_reuse_factor"),
        (SMALL, {"kv_dtype": "int4"}, "kv_dtype"),
        (SMALL, {"ranks": 3}, "32 KV heads"),
        ("no/such/model", {}, "no/such/model"),
        (7, {}, "config is a int"),
    ],
)
def test_bad_input_is_named(config, options, cause):
    with pytest.raises(kvtier.InvalidArgumentError, match=cause):
        kvtier.read_model_config(config, **options)


def test_real_configs_have_their_published_sizes():
    """The folder's README.md has a table: file, kind, full, window, sliding and state."""
    folder = os.environ.get("KVTIER_MODELS")
    if not folder:
        pytest.skip("set KVTIER_MODELS to a folder of real configs")
    table = Path(folder, "README.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \|[^|]*((?:\|[\d, ]*){4})\|", table, re.MULTILINE)
    assert len(rows) == len(list(Path(folder).glob("*_config.json"))) > 0
    for name, cells in rows:
        groups = kvtier.read_model_config(Path(folder, f"{name}_config.json"), page_size=1).groups
        full, sliding, state = (
            sum(group.geometry.page_bytes for group in groups if group.kind == kind)
            for kind in ("full", "window", "recurrent")
        )
        found = [full, max(group.window for group in groups), sliding, state]
        assert found == [int(cell.replace(",", "").strip() or 0) for cell in cells.split("|")[1:]]
