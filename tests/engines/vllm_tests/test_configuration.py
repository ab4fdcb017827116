"""Options, and versions of vLLM that the adapter does not know."""

import abc
import importlib
import io
import logging
import sys

import pytest
import vllm
from stand_in_engine import prompt
from stand_in_model import BLOCK_BYTES
from vllm.v1.kv_offload import base

import kvtier


@pytest.mark.parametrize(
    ("options", "chunks"),
    [
        ({"cpu_bytes_to_use": 41 * BLOCK_BYTES - 1}, 40),
        ({"cpu_bytes_to_use": 40.0 * BLOCK_BYTES, "ranks": 2}, 20),
        ({"cpu_bytes_to_use": str(40 * BLOCK_BYTES), "blocks_per_chunk": 3}, 13),
        ({"cpu_bytes_to_use": f"{40 * BLOCK_BYTES / 1024} KiB"}, 40),
        ({"cpu_blocks_to_use": 40, "ranks": 2, "blocks_per_chunk": 4}, 10),
    ],
)
def test_size(start_engine, options, chunks):
    engine = start_engine(**options)
    engine.check_nothing_leaked()
    assert engine.chunks("free") == chunks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu_blocks_to_use": None}, "exactly one of"),
        ({"cpu_blocks_to_use": 9, "cpu_bytes_to_use": 1 << 20}, "exactly one of"),
        ({"cpu_bytes_to_use": "8 GX"}, "cpu_bytes_to_use is '8 GX', which is not a size"),
        ({"cpu_blocks_to_use": "8GB"}, "cpu_blocks_to_use is '8GB'; it must be a whole number"),
        ({"cpu_blocks_to_use": 2.5}, "cpu_blocks_to_use is 2.5; it must be a whole number"),
        ({"cpu_blocks_to_use": -1}, "cpu_blocks_to_use is -1; it must be at least 1"),
        ({"cpu_bytes_to_use": 64}, f"cpu_bytes_to_use is 64; it must be at least {BLOCK_BYTES}"),
        ({"cpu_bytes_to_use": 1 << 20, "stages": [[0], [1, 2]]}, "set cpu_blocks_to_use instead"),
        ({"eviction_policy": "arc"}, "eviction_policy is 'arc'"),
        ({"store_threshold": 2}, "store_threshold is set; kvtier does not support it"),
    ],
)
def test_bad_options_are_refused(start_engine, options, message):
    with pytest.raises(kvtier.InvalidArgumentError, match=message):
        start_engine(**options)


@pytest.mark.parametrize("size", [40.7 * BLOCK_BYTES, str(40.7 * BLOCK_BYTES)])
def test_the_connector_alone_has_private_pools_and_recomputes(link, start_engine, size):
    engine = start_engine(connector=True, cpu_bytes_to_use=size)
    engine.run(prompt(1, 150))
    assert engine.chunks("free") == 40 - 9
    engine.forget_gpu_cache()
    link.fault = lambda direction, number: "midway"
    assert engine.run(prompt(1, 150)) == 0


@pytest.mark.parametrize(
    ("options", "mib"),
    [
        ({}, 56),
        ({"connector": True}, 320),
        ({"staging_bytes": "2.5MiB"}, 2.5),
        ({"connector": True, "staging_bytes": 5 << 20}, 5),
    ],
)
def test_the_size_of_the_staging_ring(link, start_engine, options, mib):
    start_engine(**options)
    (engine,) = link.engines
    assert engine.stats().staging_bytes == pytest.approx(mib * 2**20, rel=0.01)


def test_the_connector_fails_a_request_whose_load_fails_if_told_to(link, start_engine):
    engine = start_engine(connector=True, kv_load_failure_policy="fail")
    engine.run(prompt(1, 150))
    engine.forget_gpu_cache()
    link.fault = lambda direction, number: "midway"
    request = engine.add(prompt(1, 150))
    engine.drain()
    assert request.status.name == "FINISHED_ERROR"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"secondary_tiers": [{"type": "fs"}]}, 'secondary_tiers is set.*give .* a "store"'),
        ({"sever": "/run/kvtier.sock"}, "sever is set; .* no such option; did you mean server"),
        ({"offload_prompt_onyl": False}, "offload_prompt_onyl is set"),
        ({"offload_prompt_only": "no"}, "offload_prompt_only is 'no'; it must be true or false"),
        ({"store_trigger": "on_preemption"}, "store_trigger is set"),
        ({"server": "s", "sync_load_budget_bytes": "1MiB"}, "no server or store: with sync_load"),
        ({"spec_name": "CPUOffloadingSpec"}, "spec_name is set"),
        ({"kv_load_failure_policy": "retry"}, "kv_load_failure_policy is 'retry'"),
        ({"model_version": "v1"}, "model_version is set, but neither server nor store"),
        ({"staging_bytes": "2GiB"}, "staging_bytes is 2147483648"),
        ({"server": 7}, "server is 7; it must be text"),
        ({"server": "kvtier:///s"}, "server is a URL; it must be the path of a socket"),
        ({"server": "s", "cpu_bytes_to_use": 1 << 30}, "both server and cpu_bytes_to_use"),
        ({"server": "s", "store": "file:///x"}, "both server and store .* serve --store"),
        ({"server": "s", "weights_never_change": "yes"}, "it must be true or false"),
        ({"server": "s", "stages": [[0], [1, 2]]}, "no server or store: the blocks of pipeline"),
        ({"server": "s", "blocks_per_chunk": 2}, "no server or store: block_size or"),
        ({"server": "s", "sync_load_budget_bytes": 9}, "no server or store: with sync_load"),
        ({"store": {"url": "file:///x"}}, "store must be a URL, or a list"),
    ],
)
def test_the_connector_refuses_bad_options(start_engine, options, message):
    with pytest.raises(kvtier.InvalidArgumentError, match=message):
        start_engine(connector=True, **options)


def test_options_of_vllms_tier_that_change_nothing_are_taken(start_engine):
    off = {"async_init": False, "store_threshold": 0, "secondary_tiers": []}
    engine = start_engine(connector=True, store_trigger="on_compute", **off)
    engine.run(prompt(1, 150))
    engine.forget_gpu_cache()
    assert engine.run(prompt(1, 150)) == 144


@pytest.mark.parametrize(("text", "chunks"), [("true", 1), ("false", 3)])
@pytest.mark.parametrize("connector", [True, False])
def test_a_flag_may_be_text_and_a_size_have_a_unit(start_engine, text, chunks, connector):
    engine = start_engine(
        connector=connector, offload_prompt_only=text, sync_load_budget_bytes="1MiB"
    )
    engine.run(prompt(1, 20), new_tokens=40)
    assert engine.chunks("cached") == chunks


def test_requests_longer_than_a_call_to_the_server_stop_the_start(start_engine, serve, monkeypatch):
    monkeypatch.setattr("kvtier.engines.vllm._shared_spec.MOST_KEYS_IN_A_CALL", 19)
    with pytest.raises(kvtier.InvalidArgumentError, match=r"20 blocks.*lower --max-model-len"):
        start_engine(server=serve().socket)


def test_a_server_that_is_not_there_stops_the_start(start_engine, tmp_path):
    with pytest.raises(kvtier.UnavailableError, match="/nobody"):
        start_engine(server=f"{tmp_path}/nobody")


def test_the_spec_warns_of_what_it_ignores(start_engine, caplog):
    start_engine(secondary_tiers=[{"type": "fs"}], model_version="v1")
    assert 'ignores secondary_tiers; give KvtierConnector a "store"' in caplog.text
    assert "ignores model_version; KvtierConnector has that option" in caplog.text


def test_more_memory_than_the_machine_has_is_refused(start_engine):
    with pytest.raises(kvtier.ResourceExhaustedError, match="2 host pools of"):
        start_engine(ranks=2, cpu_blocks_to_use=2**31 - 1)


@pytest.fixture
def import_anew(monkeypatch):
    # An import also sets this, and later tests patch modules through it.
    monkeypatch.setattr("kvtier.engines.vllm", importlib.import_module("kvtier.engines.vllm"))
    for name in [name for name in sys.modules if name.startswith("kvtier.engines.")]:
        monkeypatch.delitem(sys.modules, name)
    yield lambda: importlib.import_module("kvtier.engines.vllm").KvtierSpec
    for name in [name for name in sys.modules if name.startswith("kvtier.engines.")]:
        del sys.modules[name]


def test_kvtiers_lines_go_once_through_vllms_handler_and_bear_its_name(monkeypatch):
    ours, vllms, log = logging.getLogger("kvtier"), logging.getLogger("vllm"), io.StringIO()
    monkeypatch.setattr(vllms, "handlers", [logging.StreamHandler(log)])
    monkeypatch.setattr(vllms, "level", logging.INFO)
    for name, value in {"handlers": [], "level": logging.NOTSET, "propagate": False}.items():
        monkeypatch.setattr(ours, name, value)
    for name in ("KvtierConnector", "KvtierSpec"):
        getattr(importlib.import_module("kvtier.engines.vllm"), name)
    ours.info("attached to %s", "/s")
    ours.info("kvtier keeps")
    assert log.getvalue() == "kvtier: attached to /s\nkvtier keeps\n"


def test_the_installed_vllm_is_a_tested_one(import_anew, caplog):
    import_anew()
    assert vllm.__version__ in sys.modules["kvtier.engines.vllm._interface"].TESTED_VERSIONS
    assert "was tested with" not in caplog.text


def test_an_untested_version_with_the_same_interface_is_a_warning(import_anew, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    import_anew()
    assert "and this is 9.0.0" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.delattr(base, "DevicePointers"), "DevicePointers cannot be imported"),
        (lambda m: m.delattr(base.OffloadingManager, "on_reset_flushed"), "no on_reset_flushed"),
        (lambda m: m.setattr(base, "TransferResult", object), "TransferResult has no job_id"),
        (
            lambda m: m.setattr(base.OffloadingWorker, "submit_store", lambda self, job, spec: 0),
            r"OffloadingWorker.submit_store takes \(self, job, spec\)",
        ),
        (
            lambda m: m.setattr(base, "OffloadingSpec", with_new_method(base.OffloadingSpec)),
            "a new abstract method, resize",
        ),
    ],
)
def test_a_changed_interface_is_refused(import_anew, monkeypatch, change, message):
    change(monkeypatch)
    with pytest.raises(ImportError, match=f"does not recognise.*{message}.*tested with vLLM"):
        import_anew()


def with_new_method(parent):
    class Changed(parent):
        @abc.abstractmethod
        def resize(self): ...

    return Changed
