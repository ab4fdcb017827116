"""Engines share pages only if they would compute the same bytes."""

import logging
import os
import re
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang_models import mha, mha_pool, plain
from sglang_scheduler import Scheduler, clear, prompt, save_config

import kvtier
from kvtier.engines.sglang import _identity

SHARING_HAS_ENDED = "shares this engine's pages with no other"


@pytest.fixture(autouse=True)
def server(machine):
    machine.serve("--store", machine.disk(), size="1MiB")


def hit(engine):
    return engine.run_afresh(prompt(1, 33))


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return str(path)


def adapter(folder, text):
    return {"lora_paths": ["name=" + os.path.dirname(write(folder / "lora" / "weights", text))]}


# All have pages of the same size.
DIFFERENCES = {
    "weights": lambda folder: {"path": save_config(folder / "other")},
    "rewritten weights": lambda folder: write(folder / "model" / "weights", "new") and {},
    "dummy weights": lambda _: {"load_format": "dummy"},
    "config": lambda _: {"json_model_override_args": '{"rope_theta": 5}'},
    "dtype": lambda _: {"dtype": "bfloat16"},
    "kv dtype": lambda _: {"model": lambda: mha(dtype=torch.float16)},
    "kv scales": lambda folder: {"quantization_param_path": write(folder / "scales", "{}")},
    "layout": lambda _: {"model": lambda: mha(kv_cache_layout="hnd")},
    "heads": lambda _: {"model": lambda: mha(head_num=4, head_dim=16)},
    "draft": lambda _: {
        "model": lambda: plain(mha_pool(4, 3), mtp_draft_device_pools=(mha_pool(4, 1),))
    },
    "adapter": lambda folder: adapter(folder, "a"),
    "reductions": lambda _: {"disable_custom_all_reduce": True},
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_engines_that_differ_share_nothing(machine, start, tmp_path, difference):
    assert hit(start()) == 0
    arguments = DIFFERENCES[difference](tmp_path)
    request = start(**arguments).promise(prompt(1, 33))
    assert request.host_hit_length == 0


def test_the_logs_of_two_engines_show_where_they_differ(start, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "kvtier")

    def logged(**arguments):
        caplog.clear()
        start(**arguments)
        lines = [line for line in caplog.messages if line.startswith("kvtier's namespace")]
        return set(re.findall(r"(\S+)=(\S+)", " ".join(lines)))

    first = logged()

    def differing(**arguments):
        return {name for name, _ in logged(**arguments) ^ first}

    assert differing(port=1234, log_level="debug") == set()
    assert differing(**DIFFERENCES["weights"](tmp_path)) == {"weights"}
    assert differing(**DIFFERENCES["layout"](tmp_path)) == {"pools"}
    assert differing(disable_custom_all_reduce=True) == {
        "arguments",
        "arguments.disable_custom_all_reduce",
    }
    monkeypatch.setenv("SGLANG_MAMBA_CONV_DTYPE", "float16")
    assert differing() == {"variables", "variables.SGLANG_MAMBA_CONV_DTYPE"}
    assert "float16" not in "".join(line for line in caplog.messages if "kvtier" in line)


@pytest.mark.parametrize(
    "variable",
    [("SGLANG_MAMBA_CONV_DTYPE", "float16"), ("SGLANG_OPT_USE_INKLING_FUSED_LOG_TAU", "0")],
)
def test_a_variable_of_sglangs_counts_unless_it_names_a_place(start, monkeypatch, variable):
    assert hit(start()) == 0
    monkeypatch.setenv("SGLANG_RUN_ID", "another")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "another")
    monkeypatch.setenv("SGLANG_SERVICE_OF_A_CLUSTER", "1")
    assert hit(start(port=1234, random_seed=5, max_running_requests=7)) == 32
    monkeypatch.setenv(*variable)
    assert hit(start(weights="other")) == 0


@pytest.mark.parametrize("file", ["adapter", "scales"])
def test_small_files_count_by_their_content(machine, start, tmp_path, file):
    def engine(text):
        arguments = adapter(tmp_path, text)
        if file == "scales":
            arguments = {"quantization_param_path": write(tmp_path / "scales", text)}
        options = {"server": machine.socket, "model_version": "1"}
        return start(options=options, weights=text, **arguments)

    assert [hit(engine(text)) for text in "aab"] == [0, 32, 0]


def test_a_version_names_the_weights_wherever_they_are(machine, start, tmp_path):
    def engine(version, folder):
        options = {"server": machine.socket, "model_version": version}
        return start(options=options, path=save_config(tmp_path / folder), weights=version)

    assert [hit(engine(*each)) for each in ["1a", "1b", "2a"]] == [0, 32, 0]


def test_weights_that_changed_during_the_start_are_refused(machine, tmp_path):
    """This process was running before the folder was written."""
    with pytest.raises(kvtier.FailedPreconditionError, match=r"changed while.*model_version"):
        Scheduler(mha, save_config(tmp_path / "model"), {"server": machine.socket})


def test_a_model_from_the_hub_is_known_by_its_commit(tmp_path):
    folder = tmp_path / "models--owner--name"
    save_config(folder / "snapshots" / ("c" * 40))
    write(folder / "refs" / "main", "c" * 40)
    assert _identity._commit_of("owner/name", "config.json", None, tmp_path) == "c" * 40
    for place, revision in [("owner/name", "tag"), ("owner/x", None), ("s3://a/b", None)]:
        assert _identity._commit_of(place, "config.json", revision, tmp_path) is None


def test_two_engines_that_flush_share_with_nobody_and_a_third_goes_on(machine, start):
    first, second, third = start(), start(), start()
    assert hit(first) == 0
    for engine, weights in [(first, "a"), (second, "b")]:
        engine.flush()
        engine.weights = weights
        assert (hit(engine), hit(engine)) == (0, 32)
    clear(machine)
    assert hit(third) == 32


def test_the_flush_that_ends_sharing_warns_at_once_and_no_later_one(start, caplog):
    engine = start()
    for _ in range(2):
        engine.flush()
        assert caplog.text.count(SHARING_HAS_ENDED) == 1


def tell(method, **fields):
    """SGLang's own method fails without a model, as an update may that has changed some weights."""
    with pytest.raises(AttributeError):
        getattr(SchedulerWeightUpdaterManager, method)(None, SimpleNamespace(**fields))


@pytest.mark.parametrize(
    "method",
    [
        *(f"update_weights_from_{source}" for source in ("disk", "distributed", "ipc", "tensor")),
        *(f"{step}_weight_update" for step in ("begin", "end", "plugin")),
    ],
)
def test_weights_that_never_change_outlast_a_flush_but_no_update(machine, start, caplog, method):
    engine = start(options={"server": machine.socket, "weights_never_change": True})
    assert hit(engine) == 0
    engine.flush()
    assert hit(engine) == 32

    assert SHARING_HAS_ENDED not in caplog.text
    tell(method)
    assert SHARING_HAS_ENDED in caplog.text
    engine.weights = "new"
    assert (hit(engine), hit(engine)) == (0, 32)
    engine.flush()
    assert hit(engine) == 0


def test_weights_that_changed_while_it_was_detached_are_known(start):
    engine = start()
    assert hit(engine) == 0
    engine.update_linker(attach=False)
    tell("update_weights_from_tensor")
    engine.weights = "new"
    engine.update_linker(attach=True)
    assert hit(engine) == 0
