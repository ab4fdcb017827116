"""Engines share pages only if nothing that decides their bytes differs."""

import json
import logging
import os
import re
import shutil
import time
from hashlib import md5
from pathlib import Path

import pytest
from stand_in_engine import check_reply, prompt
from vllm.config import LoadConfig, LoRAConfig, MultiModalConfig, WeightTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.lora.request import LoRARequest

import kvtier

ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}


@pytest.fixture
def on_server(start_engine, serve):
    socket = serve().socket
    return lambda *arguments, **options: start_engine(*arguments, server=socket, **options)


@pytest.fixture
def folder(model_folder, tmp_path):
    copy = Path(shutil.copytree(model_folder, tmp_path / "model"))
    (copy / "pytorch_model.bin").write_bytes(b"first weights")
    return copy


@pytest.mark.parametrize(
    "difference",
    [
        {"model_config": {"hf_overrides": ROPE}},
        {"model_config": {"dtype": "float32"}},
        {"model_config": {"quantization": "fp8"}},
        {"cache": {"cache_dtype": "fp8_e5m2"}},
        {"layout": "LBNHC"},
        {"model_version": "tuned"},
        {"config": {"load_config": LoadConfig(load_format="dummy")}},
    ],
    ids=str,
)
def test_engines_with_equal_page_sizes_but_other_bytes_share_nothing(on_server, difference):
    first, other = on_server(), on_server(**difference)
    other.load_weights("other")
    assert first.block_bytes() == other.block_bytes()
    first.run(prompt(1, 150))
    assert other.run(prompt(1, 150)) == 0
    twin = on_server(**difference)
    twin.load_weights("other")
    assert twin.run(prompt(1, 150)) == 144


def test_another_sharding_shares_nothing(on_server):
    first, other = on_server("gqa"), on_server("fp8", ranks=2)
    assert first.block_bytes() == other.block_bytes()
    first.run(prompt(1, 150))
    assert other.run(prompt(1, 150)) == 0


def test_settings_that_change_no_byte_do_not_part_engines(on_server):
    on_server().run(prompt(1, 150))
    other = on_server(
        gpu_blocks=40,
        async_scheduling=True,
        offload_prompt_only=False,
        model_config={"seed": 7, "served_model_name": "b"},
    )
    assert other.run(prompt(1, 150)) == 144


def test_weights_that_are_replaced_in_place_share_nothing(on_server, folder):
    on_server(folder=folder).run(prompt(1, 150))
    weights = folder / "pytorch_model.bin"
    before = weights.stat()
    time.sleep(0.02)
    weights.write_bytes(b"other weights")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert on_server(folder=folder).run(prompt(1, 150)) == 0


def test_copies_of_a_folder_share_under_one_model_version(on_server, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    on_server(folder=folder, model_version="v1").run(prompt(1, 150))
    assert on_server(folder=copy, model_version="v1").run(prompt(1, 150)) == 144


def test_weights_that_change_during_the_start_are_refused(on_server, folder, monkeypatch):
    def replace_weights(*arguments):
        time.sleep(0.02)
        (folder / "pytorch_model.bin").write_bytes(b"other weights")
        return 1 << 30

    monkeypatch.setattr("stand_in_worker.Worker.determine_available_memory", replace_weights)
    with pytest.raises(kvtier.FailedPreconditionError, match="changed while the engine started"):
        on_server(folder=folder)


def test_an_adapter_is_known_by_its_content(on_server, tmp_path):
    path = tmp_path / "adapter"
    path.mkdir()
    (path / "adapter_config.json").write_text(json.dumps({"r": 8}))

    def run_with(content):
        (path / "adapter_model.safetensors").write_text(content)
        engine = on_server(config={"lora_config": LoRAConfig()})
        engine.load_weights(content)
        return engine.run(prompt(1, 150), lora_request=LoRARequest("sql", 1, str(path)))

    assert [run_with(content) for content in ("one", "two", "one")] == [0, 0, 144]


def test_an_adapter_that_changes_under_an_engine_stays_its_own(on_server, tmp_path):
    weights = tmp_path / "adapter_model.safetensors"
    adapter = LoRARequest("sql", 1, str(tmp_path))
    weights.write_text("one")
    early = on_server(config={"lora_config": LoRAConfig()})
    early.load_weights("one")
    time.sleep(0.02)
    weights.write_text("two")
    early.run(prompt(1, 150), lora_request=adapter)
    late = on_server(config={"lora_config": LoRAConfig()})
    late.load_weights("two")
    assert late.run(prompt(1, 150), lora_request=adapter) == 0


@pytest.mark.parametrize("served_before", [True, False])
@pytest.mark.parametrize("way", ["link", "rename", "same id"])
def test_an_adapter_that_is_swapped_for_an_older_one_stays_the_engines_own(
    on_server, tmp_path, way, served_before
):
    current, one, two = (tmp_path / name for name in ("current", "one", "two"))
    for path in (one, two):
        path.mkdir()
        (path / "adapter_model.safetensors").write_text(path.name)
    current.symlink_to(one) if way == "link" else one.rename(current)
    time.sleep(0.02)
    early = on_server(config={"lora_config": LoRAConfig()})
    early.load_weights("one")
    if served_before or way == "same id":
        early.run(prompt(2, 50), lora_request=LoRARequest("sql", 1, str(current)))
    if way == "same id":
        current = two
    else:
        current.rename(tmp_path / "old")
        current.symlink_to(two) if way == "link" else two.rename(current)
    adapter = LoRARequest("sql", 1, str(current))
    early.run(prompt(1, 150), lora_request=adapter)
    late = on_server(config={"lora_config": LoRAConfig()})
    late.load_weights("two")
    assert late.run(prompt(1, 150), lora_request=adapter) == 0


def test_sharing_is_refused_where_images_are_not_hashed(on_server, monkeypatch):
    def with_images(factory, config, *arguments, **options):
        config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)
        return build(factory, config, *arguments, **options)

    build = KVConnectorFactory.create_connector.__func__
    monkeypatch.setattr(KVConnectorFactory, "create_connector", classmethod(with_images))
    with pytest.raises(kvtier.FailedPreconditionError, match="numbers images"):
        on_server(cache={"enable_prefix_caching": False})


def test_engines_that_reset_with_jobs_in_flight_part_from_all_others(link, on_server, caplog):
    first, second, third = on_server(), on_server(), on_server()
    third.run(prompt(1, 150))
    link.lag = lambda direction, number: 10
    for seed, engine in enumerate([first, second], 2):
        requests = engine.add(prompt(1, 150)), engine.add(prompt(seed, 90), new_tokens=20)
        engine.step_until(lambda: link.in_flight("load") and link.in_flight("backup"))
        engine.core.abort_requests([request.request_id for request in requests])
        engine.core.reset_prefix_cache(reset_connector=True)
        engine.drain()
        engine.forget_gpu_cache()
        engine.load_weights(f"new {seed}")
    assert caplog.text.count("shares no pages until it restarts") == 2
    for engine in (first, second):
        assert engine.run(prompt(1, 150)) == 0
        engine.forget_gpu_cache()
        assert engine.run(prompt(1, 150)) == 144
    third.forget_gpu_cache()
    assert third.run(prompt(1, 150)) == 144
    third.check_nothing_leaked()


def test_weights_that_never_change_share_across_resets_and_sleep(link, on_server):
    engine, other = on_server(weights_never_change=True), on_server()
    other.run(prompt(1, 150))
    link.lag = lambda direction, number: 10
    running = engine.add(prompt(2, 150), new_tokens=20)
    engine.step_until(lambda: link.in_flight("backup"))
    engine.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.drain()
    check_reply(running)
    engine.workers[0].synchronize_device = link.run_all
    engine.core.sleep(level=1)
    engine.core.wake_up()
    assert engine.run(prompt(1, 150)) == 144
    assert other.run(prompt(2, 150)) == 144
    engine.check_nothing_leaked()


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("VLLM_SERVER_DEV_MODE", {}),
        ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", {"config": {"lora_config": LoRAConfig()}}),
        ("--worker-extension-cls", {"parallel": {"worker_extension_cls": "a.B"}}),
        (
            "--weight-transfer-config",
            {"config": {"weight_transfer_config": WeightTransferConfig()}},
        ),
    ],
)
def test_sharing_is_refused_where_weights_can_change_unseen(on_server, monkeypatch, way, options):
    if way.startswith("VLLM"):
        monkeypatch.setattr(f"vllm.envs.{way}", True, raising=False)
    with pytest.raises(kvtier.FailedPreconditionError, match=f"with {way}.*weights_never_change"):
        on_server(**options)
    on_server(weights_never_change=True, **options).run(prompt(1, 50))


def test_the_logs_of_two_engines_show_where_they_differ(on_server, caplog):
    caplog.set_level(logging.INFO, "kvtier")

    def logged(**options):
        caplog.clear()
        on_server(**options)
        assert re.search("kvtier keeps plain pages .* with write-through", caplog.text)
        (line,) = (line for line in caplog.messages if line.startswith("kvtier's namespace"))
        return set(re.findall(r"(\S+)=(\S+)", line))

    assert [name for name, _ in logged() - logged(model_version="tuned")] == ["model"]


def test_block_hashes_that_differ_between_processes_are_reported(on_server, monkeypatch, caplog):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    on_server()
    assert "PYTHONHASHSEED" not in caplog.text
    monkeypatch.setattr("vllm.utils.hashing._xxhash_digest", lambda data: md5(data).digest())
    on_server(cache={"prefix_caching_hash_algo": "xxhash"})
    assert "give all engines the same PYTHONHASHSEED" in caplog.text
