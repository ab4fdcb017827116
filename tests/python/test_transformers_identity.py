"""Whatever else decides the KV, PrefixCache gives the result of the model alone."""

import contextlib
import types

import pytest
import torch
import transformers

from kvtier.transformers import PrefixCache
from support import refused
from tiny_models import (
    GREEDY,
    SMALL,
    assert_generates_alike,
    cached_tokens,
    make_model,
    make_prompt,
)


def adapted(alpha=8, active="default", seed=0, **settings):
    peft = pytest.importorskip("peft")
    model = make_model()
    torch.manual_seed(seed)
    settings |= {"r": 4, "lora_alpha": alpha, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], **settings))
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], **settings))
    model.set_adapter(active)
    return model.eval()


def attention(model):
    return next(module for module in model.modules() if hasattr(module, "v_proj"))


def changed(change, make=make_model):
    def make_changed():
        model = make()
        change(model)
        return model

    return make_changed


def rescale(model):
    attention(model).scaling *= 3


def patch_forward(model, factor=2):
    def forward(self, inputs):
        return factor * torch.nn.Linear.forward(self, inputs)

    projection = attention(model).v_proj
    projection.forward = types.MethodType(forward, projection)


class Scaled(torch.nn.Module):
    """Its scale is neither a parameter nor a buffer."""

    def __init__(self, inner, scale):
        super().__init__()
        self.inner, self.state = inner, {"scale": torch.tensor([scale])}

    def forward(self, inputs):
        return self.inner(inputs) * self.state["scale"]


def wrap(model, scale=2.0):
    attention(model).v_proj = Scaled(attention(model).v_proj, scale).eval()


class ScaledParameter(torch.nn.Parameter):
    """Carries its scale, as the weights of bitsandbytes do."""


class ScaledLinear(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * self.weight.scale


def scale_the_weight(model, scale=2.0):
    projection = attention(model).v_proj
    projection.__class__ = ScaledLinear
    projection.weight = ScaledParameter(projection.weight.data)
    projection.weight.scale = torch.tensor(scale)


def negate(model):
    attention(model).v_proj.weight.data.neg_()


def change_one_weight(model):
    with torch.no_grad():
        attention(model).v_proj.weight[3, 3] += 5


def quantise(model):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())


def pack(model):
    """PyTorch's own quantisation, after which a weight is no parameter."""
    torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.float16, inplace=True)


def hits_across_restarts(tmp_path, makers, **options):
    prompt, hits = make_prompt(40), []
    for make in makers:
        torch.manual_seed(0)
        model = make()
        with PrefixCache(
            model, store=f"file://{tmp_path}/kv?size=8MiB", **SMALL, **options
        ) as cache:
            hits.append(assert_generates_alike(cache, model, prompt))
    return hits


@pytest.mark.parametrize("weights_version", [None, "v1"])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        pytest.param(adapted, lambda: adapted(alpha=32), id="alpha"),
        pytest.param(adapted, lambda: adapted(use_rslora=True), id="rslora"),
        pytest.param(adapted, lambda: adapted(active="other"), id="active"),
        pytest.param(adapted, lambda: adapted(seed=1), id="adapter_weights"),
        pytest.param(adapted, changed(lambda m: m.disable_adapter_layers(), adapted), id="off"),
        pytest.param(make_model, changed(rescale), id="attribute"),
        pytest.param(changed(patch_forward), changed(lambda m: patch_forward(m, 3)), id="forward"),
        pytest.param(make_model, changed(wrap), id="module"),
    ],
)
def test_a_store_keeps_settings_apart(tmp_path, one, other, weights_version):
    makers = [one, other, one, other]
    assert hits_across_restarts(tmp_path, makers, weights_version=weights_version) == [0, 0, 32, 32]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        pytest.param(changed(quantise), changed(quantise, changed(negate)), id="torchao"),
        pytest.param(changed(pack), changed(pack, changed(negate)), id="packed"),
        pytest.param(changed(wrap), changed(lambda model: wrap(model, 3.0)), id="unregistered"),
        pytest.param(
            changed(scale_the_weight), changed(lambda m: scale_the_weight(m, 3.0)), id="carried"
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_store_keeps_weights_apart_however_they_are_held(tmp_path, one, other):
    assert hits_across_restarts(tmp_path, [one, other, one, other]) == [0, 0, 32, 32]


@pytest.mark.parametrize("weights_version", [None, "v1"])
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_ordinary_steps_after_loading_leave_the_stored_keys(tmp_path, weights_version):
    def prepared():
        model = make_model()
        model.resize_token_embeddings(101, mean_resizing=False)
        model.config.update(
            {"pad_token_id": 100, "attention_dropout": 0.1, "max_position_embeddings": 9000}
        )
        model.gradient_checkpointing_enable()
        return model

    def made_so():
        source = prepared()
        model = transformers.LlamaForCausalLM(source.config).eval()
        model.load_state_dict(source.state_dict())
        return model

    makers = [made_so, prepared]
    assert hits_across_restarts(tmp_path, makers, weights_version=weights_version) == [0, 32]


def test_a_model_that_its_configuration_alone_cannot_build_has_a_store(tmp_path):
    class Rescaled(transformers.LlamaForCausalLM):
        def __init__(self, config, factor):
            super().__init__(config)
            attention(self).scaling *= factor

    plain = type("Rescaled", (transformers.LlamaForCausalLM,), {})
    makers = [lambda f=f: Rescaled(make_model().config, f).eval() for f in (2, 3, 2, 1)]
    makers.append(lambda: plain(make_model().config).eval())
    assert hits_across_restarts(tmp_path, makers) == [0, 0, 32, 0, 32]


def test_the_generation_settings_of_an_adapters_wrapper_count():
    model = adapted()
    with PrefixCache(model, **SMALL) as cache, refused("num_beams"):
        model.generation_config = transformers.GenerationConfig(num_beams=2)
        cache.generate(make_prompt(40), max_new_tokens=2)


def test_offloaded_weights_are_hashed_as_those_in_memory(tmp_path):
    pytest.importorskip("accelerate")

    def loaded(name, place):
        places = {"model.layers.0": place, "model.embed_tokens": place, "lm_head": "cpu"}
        places |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb"], "cpu")
        return lambda: transformers.LlamaForCausalLM.from_pretrained(
            tmp_path / name, device_map=places, offload_folder=tmp_path / "offload"
        )

    model = make_model()
    model.save_pretrained(tmp_path / "one")
    negate(model)
    model.save_pretrained(tmp_path / "other")
    makers = [loaded("one", "disk"), loaded("other", "disk"), loaded("one", "cpu")]
    assert hits_across_restarts(tmp_path, makers) == [0, 0, 32]


def test_a_model_with_every_weight_offloaded_hits(device):
    accelerate = pytest.importorskip("accelerate")
    model, prompt = accelerate.cpu_offload(make_model(), device), make_prompt(40)
    with PrefixCache(model, **SMALL) as cache:
        assert [assert_generates_alike(cache, model, prompt) for _ in range(2)] == [0, 32]


def test_one_scale_for_all_tokens_of_a_pass_is_refused():
    def quantise_input(_, args):
        step = args[0].abs().max() / 127
        return (args[0] / step).round() * step

    model = make_model()
    attention(model).v_proj.register_forward_pre_hook(quantise_input)
    with refused("LlamaForCausalLM.*quantises a prefix"):
        PrefixCache(model, **SMALL)


def test_weights_that_cannot_be_read_need_a_version(tmp_path):
    def with_meta_buffer():
        model = make_model()
        model.model.register_buffer("unread", torch.empty(3, device="meta"))
        return model

    with refused("model.unread cannot be hashed.*weights_version"):
        hits_across_restarts(tmp_path, [with_meta_buffer])
    assert hits_across_restarts(tmp_path, [with_meta_buffer] * 2, weights_version="v1") == [0, 32]


def test_each_adapter_keeps_its_own_hits_between_calls():
    model, prompt = adapted(), make_prompt(40)
    with PrefixCache(model, **SMALL) as cache:
        for expected in (0, 32):
            for name in ("default", "other"):
                model.set_adapter(name)
                assert assert_generates_alike(cache, model, prompt) == expected
            with model.disable_adapter():
                assert assert_generates_alike(cache, model, prompt) == expected


@pytest.mark.parametrize(
    "change", [rescale, patch_forward, wrap, negate, change_one_weight, quantise]
)
def test_a_change_between_calls_starts_new_pages(change):
    model, prompt = make_model(), make_prompt(40)
    with PrefixCache(model, **SMALL) as cache:
        cache.generate(prompt, max_new_tokens=1)
        change(model)
        assert cached_tokens(cache, prompt) == 0
        assert [assert_generates_alike(cache, model, prompt) for _ in range(2)] == [0, 32]


def test_a_write_through_data_is_seen_on_each_device(device):
    model, prompt = make_model(device=device), make_prompt(40, device)
    with PrefixCache(model, **SMALL) as cache:
        cache.generate(prompt, max_new_tokens=1)
        negate(model)
        assert assert_generates_alike(cache, model, prompt) == 0


def test_weights_that_change_during_a_call_leave_no_pages():
    model, prompt = make_model(), make_prompt(20)

    def rescale_once(input_ids, scores):
        if input_ids.shape[1] == 20:
            rescale(model)
        return scores

    with PrefixCache(model, **SMALL) as cache:
        scaling = attention(model).scaling
        history = cache.generate(prompt, max_new_tokens=20, logits_processor=[rescale_once])
        attention(model).scaling = scaling
        assert assert_generates_alike(cache, model, history) == 0


def test_weights_that_a_version_names_share_pages_with_a_process_that_starts_on_them(tmp_path):
    model, prompt = make_model(), make_prompt(40)
    options = {**SMALL, "store": f"file://{tmp_path}?size=8MiB"}
    with PrefixCache(model, weights_version="v1", **options) as cache:
        negate(model)
        cache.kv_cache.set_weights_version("v2")
        cache.generate(prompt, max_new_tokens=1)
    with PrefixCache(model, weights_version="v2", **options) as cache:
        assert assert_generates_alike(cache, model, prompt) == 32


def test_adapters_whose_kv_does_not_follow_from_the_prefix_are_refused_by_name():
    peft = pytest.importorskip("peft")
    tuning = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with refused("adapter 'default'.*tokens before the prompt"):
        PrefixCache(peft.get_peft_model(make_model(), tuning).eval(), **SMALL)
    with refused("adapter 'default'.*later tokens"):
        PrefixCache(adapted(alora_invocation_tokens=[5, 6]), **SMALL)


def test_dropout_in_one_module_is_refused():
    model = adapted(lora_dropout=0.5)
    with PrefixCache(model, **SMALL) as cache, refused("lora_dropout.*training mode"):
        attention(model).v_proj.train()
        cache.generate(make_prompt(4), max_new_tokens=1)


def steer(model):
    return attention(model).v_proj.register_forward_hook(lambda _, args, output: output + 1)


def steer_in_place(model):
    def hook(_, args):
        args[0].data.mul_(2)

    return attention(model).v_proj.register_forward_pre_hook(hook)


def edit_the_cache(model):
    def hook(_, args, kwargs, output):
        layer = kwargs.get("cache", kwargs.get("past_key_values")).layers[0]
        layer.values = layer.values / 2

    return attention(model).register_forward_hook(hook, with_kwargs=True)


def steer_globally(model):
    projection = attention(model).v_proj
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, output: output + 1 if module is projection else None
    )


@pytest.mark.parametrize("add_hook", [steer, steer_in_place, edit_the_cache, steer_globally])
def test_a_hook_that_changes_values_neither_gets_nor_leaves_pages(add_hook, caplog):
    model, cached, new = make_model(), make_prompt(40), make_prompt(40)
    with PrefixCache(model, **SMALL) as cache:
        cache.generate(cached, max_new_tokens=1)
        for prompt in (cached, new):
            with add_hook(model):
                assert_generates_alike(cache, model, prompt)
        assert [assert_generates_alike(cache, model, p) for p in (cached, new)] == [32, 0]
    assert caplog.text.count("runs uncached: a") == 1


def test_a_call_that_starts_again_for_a_hook_streams_and_samples_as_the_model_alone():
    model, prompt = make_model(), make_prompt(40)

    def streamed(generate):
        pieces = []
        streamer = types.SimpleNamespace(put=pieces.append, end=lambda: None)
        torch.manual_seed(1)
        generate(prompt, max_new_tokens=5, do_sample=True, streamer=streamer)
        return [piece.tolist() for piece in pieces]

    with PrefixCache(model, **SMALL) as cache:
        cache.generate(prompt, max_new_tokens=1)
        steer(model)
        assert streamed(cache.generate) == streamed(model.generate)


def test_making_a_cache_draws_no_random_number(tmp_path):
    model = make_model()
    model.generation_config.do_sample = True
    state = torch.get_rng_state()
    PrefixCache(model, store=f"file://{tmp_path}?size=8MiB", **SMALL).close()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["hidden_states", "attentions"])
@pytest.mark.parametrize("given_in", ["arguments", "generation_config"])
def test_outputs_for_each_token_cover_the_whole_prompt(name, given_in):
    model, prompt = make_model(attn_implementation="eager"), make_prompt(40)
    arguments = {f"output_{name}": True, "max_new_tokens": 2, **GREEDY}
    if given_in == "generation_config":
        arguments = {given_in: transformers.GenerationConfig(**arguments)}
    with PrefixCache(model, **SMALL) as cache:
        cache.generate(prompt, max_new_tokens=1)
        output = cache.generate(prompt, **arguments)
        torch.testing.assert_close(output[name], model.generate(prompt, **arguments)[name])
        assert assert_generates_alike(cache, model, prompt) == 32


@pytest.mark.parametrize("place", [0, 35])
def test_padding_without_a_mask_is_hidden_as_by_the_model_alone(place):
    model, prompt = make_model(pad_token_id=0), make_prompt(40)
    prompt[0, place : place + 3] = 0
    ones = torch.ones_like(prompt)
    with PrefixCache(model, **SMALL) as cache:
        for expected in (0, 32):
            assert assert_generates_alike(cache, model, prompt) == 0
            assert assert_generates_alike(cache, model, prompt, attention_mask=ones) == expected
        # A padding token that also ends a text is not hidden.
        assert assert_generates_alike(cache, model, prompt, eos_token_id=[99, 0]) == 32


def test_a_changed_configuration_ends_the_caching():
    model, prompt = make_model(), make_prompt(40)
    with PrefixCache(model, **SMALL) as cache:
        cache.generate(prompt, max_new_tokens=1)
        model.config.pad_token_id = 0
        assert assert_generates_alike(cache, model, prompt) == 32
        model.config.is_causal = False
        assert assert_generates_alike(cache, model, prompt) == 0


def test_phi3_outgrows_its_original_length_as_it_does_alone():
    model = make_model("phi3", original_max_position_embeddings=48, pad_token_id=0)
    prompt = make_prompt(60)
    with PrefixCache(model, **SMALL) as cache:
        cache.generate(prompt[:, :40], max_new_tokens=1)
        assert assert_generates_alike(cache, model, prompt[:, :40], max_new_tokens=30) == 32
        assert assert_generates_alike(cache, model, prompt) == 0


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_checkpoints_own_generation_settings_are_no_obstacle(mode):
    with mode():
        model, prompt = make_model(), make_prompt(40)
        model.generation_config.cache_implementation = "hybrid"  # as Gemma's have it
        with PrefixCache(model, **SMALL) as cache:
            assert [assert_generates_alike(cache, model, prompt) for _ in range(2)] == [0, 32]
