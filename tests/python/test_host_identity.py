"""Which engines find each other's pages on a server, and which must not."""

import dataclasses
import functools
from pathlib import Path

import pytest
import torch
import transformers

import kvtier
from host_client import eventually
from kvtier import KvGeometry, ModelIdentity, PlaneSpec, RequestScope
from kvtier.transformers import PrefixCache
from support import PROMPT, Engine, held_stream, hit, run_python

BASE = ModelIdentity(model="model rope_theta=1e4", weights_version="r1")
mha = functools.partial(KvGeometry.mha, layers=2, kv_heads=2, head_dim=8, page_size=4)


def with_scales(token_rows):
    scales = (PlaneSpec(layer=n, page_bytes=128, token_rows=token_rows) for n in range(2))
    return mha(dtype="float8_e4m3fn").with_side_planes(scales)


@dataclasses.dataclass(frozen=True)
class Variant:
    identity: ModelIdentity = BASE
    geometry: KvGeometry = dataclasses.field(default_factory=lambda: mha(dtype="float16"))
    scope: RequestScope | None = None

    def keys(self):
        return kvtier.PageHasher(self.identity, self.geometry).keys(PROMPT, scope=self.scope)


VARIANTS = {
    "base": Variant(),
    "model": Variant(dataclasses.replace(BASE, model="other rope_theta=1e4")),
    "revision": Variant(dataclasses.replace(BASE, weights_version="r2")),
    "rope": Variant(dataclasses.replace(BASE, model="model rope_theta=1e6")),
    "dtype": Variant(geometry=mha(dtype="bfloat16")),
    "scales by token": Variant(geometry=with_scales(token_rows=True)),
    "scales by page": Variant(geometry=with_scales(token_rows=False)),
    "layout": Variant(geometry=mha(dtype="float16", layout="head_major")),
    "adapter": Variant(scope=RequestScope(adapter="one")),
    "another adapter": Variant(scope=RequestScope(adapter="two")),
}


@pytest.mark.parametrize("through", ["memory", "a store"])
def test_engines_that_differ_in_anything_share_a_pool_and_no_page(machine, through):
    machine.serve("--store", machine.disk())
    for name, variant in VARIANTS.items():
        engine, twin = (machine.client(page_bytes=variant.geometry.page_bytes) for _ in range(2))
        assert (engine.fetch(variant.keys()), engine.write(variant.keys())) == (0, 3), name
        if through == "a store":
            machine.clear()
        assert twin.fetch(variant.keys()) == 3, name
        if through == "a store":
            machine.clear()
    assert machine.pool()["fetched_pages"] == (0 if through == "memory" else 3 * len(VARIANTS))


@pytest.mark.parametrize("through", ["memory", "a store"])
def test_caches_that_differ_in_anything_share_no_page_of_their_store(machine, through):
    def serve(variant):
        pool = kvtier.DevicePool(variant.geometry, device="cpu", pages=8)
        options = {"identity": variant.identity, "store": f"kvtier://{machine.socket}"}
        with kvtier.KvCache(pool, kvtier.HostPool(pool, pages=8), **options) as cache:
            with cache.begin(cache.start_prefetch(PROMPT, scope=variant.scope).take()) as sequence:
                found = sequence.hit
                with cache.prepare([(sequence, len(PROMPT) - found.tokens)]) as step:
                    step.wait()
                    step.commit()
            cache.flush()
        if through == "a store":
            machine.clear()
        return found

    machine.serve("--store", machine.disk())
    for name, variant in VARIANTS.items():
        assert (serve(variant), serve(variant)) == (hit(), hit(storage=12)), name


def test_a_prefix_cache_finds_the_pages_of_an_equal_model_and_none_of_another_rope(machine):
    def serve(theta):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=100,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            initializer_range=0.5,
            eos_token_id=None,
            rope_parameters={"rope_type": "default", "rope_theta": theta},
        )
        model = transformers.LlamaForCausalLM(config).eval()
        prompt, store = torch.arange(1, 42)[None], f"kvtier://{machine.socket}"
        with PrefixCache(model, device_bytes="1MiB", host_bytes="1MiB", store=store) as cache:
            reply = cache.generate(prompt, max_new_tokens=4)
            assert torch.equal(reply, model.generate(prompt, max_new_tokens=4))
            return cache.stats().storage.hit_tokens

    machine.serve()
    assert [serve(1e4), serve(1e6), serve(1e4), serve(1e6)] == [0, 0, 32, 32]


def test_a_cache_finds_the_pages_of_another_process(machine, device):
    machine.serve()
    program = """
import sys
sys.path.insert(0, sys.argv[1])
from support import PROMPT, Engine
engine = Engine("cpu", store=sys.argv[2])
print(engine.serve(PROMPT).tokens)
engine.cache.flush()
"""
    url = f"kvtier://{machine.socket}"
    assert run_python("-c", program, Path(__file__).parent, url) == "0\n"
    assert Engine(device, store=url).serve(PROMPT) == hit(storage=12)


def test_two_of_three_engines_reset_with_jobs_in_flight_and_the_third_keeps_its_hits(machine):
    def keys(version, prompt):
        hasher = kvtier.PageHasher(ModelIdentity(weights_version=version), mha())
        return hasher.keys(range(prompt, prompt + 16))

    machine.serve("--store", machine.disk())
    first, second, third = (machine.peer() for _ in range(3))
    third.write(keys("old", 0))
    resets = {"new": (first, 100), "newer": (second, 200)}
    jobs = {
        version: (engine.hold(keys("old", 0)), engine.reserve(keys("old", prompt)))
        for version, (engine, prompt) in resets.items()
    }

    # Each changes its keys, and only then do its load and its backup from before end.
    for version, (engine, prompt) in resets.items():
        assert (engine.fetch(keys(version, 0)), engine.write(keys(version, 0))) == (0, 4)
        loading, backing_up = jobs[version]
        engine.check(keys("old", 0), loading)
        engine.release(keys("old", 0))
        engine.fill(backing_up.keys, backing_up.pages)
        engine.publish(backing_up.keys[:2])
        engine.abandon(backing_up.keys[2:])
        assert (engine.fetch(keys(version, prompt)), engine.read(keys(version, 0))) == (0, 4)

    assert [third.read(keys("old", prompt)) for prompt in (0, 100, 200)] == [4, 2, 2]
    eventually(lambda: machine.pool()["held_pages"] == 0)
    assert third.room() == 64


def test_two_of_three_caches_take_new_weights_with_backups_in_flight(machine):
    machine.serve()
    url, late = f"kvtier://{machine.socket}", list(range(200, 209))
    first, second, third = (Engine("cpu", store=url) for _ in range(3))
    third.serve(PROMPT)
    third.cache.flush()

    for engine, version in ((first, "new"), (second, "newer")):
        cache = engine.cache
        assert engine.serve(PROMPT) == hit(storage=12)
        stream = held_stream("cpu", 200)
        with (
            cache.begin(cache.match(late)) as sequence,
            cache.prepare([(sequence, len(late))], stream=stream) as step,
        ):
            step.commit(stream)
        cache.set_weights_version(version)
        cache.drain()
        assert (engine.serve(late), engine.serve(PROMPT)) == (hit(), hit())
        cache.flush()
        assert cache.available_pages == 8

    for tier in ("device", "host"):
        third.cache.clear(tier)
    assert third.serve(PROMPT) == hit(storage=12)
    third.cache.drain()
    eventually(lambda: machine.pool()["held_pages"] == 0)
