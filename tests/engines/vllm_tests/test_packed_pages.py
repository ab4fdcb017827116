"""The option packed_pages."""

import pytest
from stand_in_engine import prompt

import kvtier

PLAIN_BYTES = 3 * 16 * 2 * 64 * 2  # of "wide": layers, tokens, heads, K and V, bfloat16


@pytest.fixture
def layouts(monkeypatch):
    """Of the host pools that workers copy to."""
    seen, engine = [], kvtier.TransferEngine

    def note(device, host, **options):
        seen.append(host.layout)
        return engine(device, host, **options)

    monkeypatch.setattr(kvtier, "TransferEngine", note)
    return seen


@pytest.fixture
def start(start_engine):
    return lambda model="wide", dtype="bfloat16", **options: start_engine(
        model, model_config={"dtype": dtype}, **options
    )


def hit_from_host(engine):
    engine.run(prompt(1, 150))
    engine.forget_gpu_cache()
    return engine.run(prompt(1, 150))


@pytest.mark.parametrize(
    "options",
    [{}, {"blocks_per_chunk": 3}, {"connector": True, "layout": "BLHNC"}, {"model": "mla"}],
    ids=str,
)
def test_private_pools_give_back_every_byte(start, layouts, options):
    assert hit_from_host(start(packed_pages="true", **options)) == 144
    assert layouts == ["packed"]


def test_packed_pages_stay_within_the_memory_given(start):
    engine = start(packed_pages=True, cpu_bytes_to_use=102 * PLAIN_BYTES)
    engine.read_metrics()
    assert engine.chunks("free") in (99, 100)


def test_ranks_share_packed_pages_with_those_that_pack_and_no_others(start, serve, layouts):
    options = {"ranks": 2, "model_version": "v1"}
    server = serve()
    first, second = (start(server=server.socket, packed_pages=True, **options) for _ in range(2))
    assert [engine.run(prompt(1, 150)) for engine in (first, second)] == [0, 144]
    assert layouts == ["packed"] * 4
    plain = start(server=serve().socket, **options)
    managers = [
        each.core.scheduler.connector.connector_scheduler.manager for each in (first, plain)
    ]
    assert managers[0]._identity.namespace != managers[1]._identity.namespace


@pytest.mark.parametrize("options", [{}, {"packed_pages": False}], ids=str)
def test_pages_are_plain_unless_it_is_set(start, layouts, options):
    start(**options)
    assert layouts == ["page_major"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "fp8", "cache": {"cache_dtype": "fp8"}}, "the KV cache is .*only bfloat16"),
        ({"model": "gqa"}, "packed_pages is set, but .* at least 2048 bytes"),
        ({"packed_pages": "yes"}, "it must be true or false"),
    ],
)
def test_a_cache_that_cannot_be_packed_is_refused(start, options, message):
    with pytest.raises(kvtier.InvalidArgumentError, match=message):
        start(**{"packed_pages": True} | options)
