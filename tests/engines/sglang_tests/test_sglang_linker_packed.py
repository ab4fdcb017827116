"""The option packed_pages."""

import functools

import pytest
from sglang_models import MODELS, mha, recurrent, windowed
from sglang_scheduler import clear, prompt

import kvtier

wide = functools.partial(mha, 16)


def layouts(engine):
    return [group._host.layout for group in engine.linker.pools.values()]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (wide, ["packed"]),
        (MODELS["sparse"], ["packed"]),
        (functools.partial(windowed, page_size=16), ["packed", "packed"]),
        (functools.partial(recurrent, page_size=64), ["packed", "page_major"]),
    ],
    ids=["mha", "sparse", "window", "recurrent"],
)
def test_every_byte_comes_back_from_memory_and_disk(machine, start, model, expected):
    machine.serve("--store", machine.disk(size="64MiB"), size="16MiB")
    engine = start(model, {"server": machine.socket, "packed_pages": "true"})
    assert layouts(engine) == expected
    engine.run(prompt(1, 128))
    assert engine.run_afresh(prompt(1, 129)) == 128
    engine.empty_device()
    clear(machine)
    assert engine.run(prompt(1, 129)) == 128


def test_packed_and_plain_pages_have_other_keys(start, tmp_path):
    engines = [
        start(wide, {"cpu_blocks_to_use": 8, "store": f"file://{tmp_path}/{n}?size=8MiB", **more})
        for n, more in enumerate([{}, {"packed_pages": False}, {"packed_pages": True}])
    ]
    plain, off, packed = (engine.linker.pools["kv"].keys(["00" * 32]) for engine in engines)
    assert plain == off != packed
    assert list(map(layouts, engines)) == [["page_major"], ["page_major"], ["packed"]]
    assert engines[2].linker.pools["kv"].cache.stats().pages == 8


@pytest.mark.parametrize(
    ("model", "message"),
    [(MODELS["mha_fp8"], "the KV cache is float8_e4m3fn; only"), (mha, "at least 2048 bytes")],
)
def test_a_cache_that_cannot_be_packed_is_refused(start, model, message):
    with pytest.raises(kvtier.InvalidArgumentError, match=f"packed_pages is set, but .*{message}"):
        start(model, {"cpu_blocks_to_use": 8, "packed_pages": True})
