"""examples/engine.py against generate()."""

import re
import runpy
import sys

import pytest
import torch
from huggingface_hub import snapshot_download

import chat
import kvtier
from support import ROOT
from tiny_models import make_model, make_prompt


@pytest.fixture
def example():
    return runpy.run_path(str(ROOT / "examples/engine.py"))


def expected_replies(model, prompts, **arguments):
    inputs = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    return [model.generate(ids, **arguments)[0, ids.shape[1] :].tolist() for ids in inputs]


@pytest.mark.parametrize("pages", [8, 64])
def test_its_tokens_are_those_of_generate_with_and_without_preemption(example, device, pages):
    model = make_model(device=device)
    common = make_prompt(40)[0].tolist()
    prompts = [common + make_prompt(n)[0].tolist() for n in (1, 8, 50, 3, 24, 9)] + [[5], common]
    expected = expected_replies(model, prompts, max_new_tokens=30, eos_token_id=7)
    assert len(set(map(len, expected))) > 1

    engine = example["Engine"](model, pages, max_rows=4, chunk=24)
    assert engine.generate(prompts, 30, 7) == expected
    assert (engine.cache.stats().transfers.load.transfers > 0) == (pages == 8)
    assert engine.cache.available_pages == pages


def test_requests_that_arrive_together_compute_their_common_prefix_once(example, device):
    engine = example["Engine"](make_model(device=device), 64, chunk=24)
    common = make_prompt(64)[0].tolist()
    engine.generate([[*common, last] for last in range(8)], 2, -1)
    assert engine.cache.stats().device.hit_tokens == 7 * 64


def test_a_request_that_cannot_fit_ends_in_an_error(example):
    with pytest.raises(kvtier.ResourceExhaustedError):
        example["Engine"](make_model(), 2).generate([[1] * 30, [2] * 30], 8, -1)


def test_a_model_with_windows_is_refused(example):
    with pytest.raises(NotImplementedError, match="only full attention"):
        example["Engine"](make_model("mistral", sliding_window=8), 8)


@pytest.mark.download
def test_it_runs_a_real_model_from_a_folder(example, device, monkeypatch, capsys):
    folder = snapshot_download(chat.MODEL, allow_patterns=["config.json", "tok*", "*.safetensors"])
    monkeypatch.setattr(sys, "argv", ["", "--model", folder, "--device", device])
    example["main"]()
    output = capsys.readouterr().out
    assert "The tokens equal generate()'s." in output
    assert int(re.search(r"(\d+) tokens hit", output)[1]) >= 7 * 32
