"""The proof on a real model, and the examples. `-m "not download"` leaves out the model."""

import re
import runpy
import sys

import pytest
import torch
from transformers import AutoTokenizer, DynamicCache

import chat
from support import ROOT, run_python, same_bits


@pytest.mark.download
def test_a_chat_goes_on_unchanged_from_the_host_and_from_disk(device, tmp_path):
    model = chat.load_model(device)
    tokenizer = AutoTokenizer.from_pretrained(chat.MODEL)
    store = f"file://{tmp_path}/store?size=256MiB"
    in_memory = DynamicCache(config=model.config)

    def ask(history, question):
        turn = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        text = turn if history.numel() == 0 else f"<|im_end|>\n{turn}"
        return torch.cat([history, tokenizer(text, return_tensors="pt").input_ids.to(device)], 1)

    def answer_from_memory(prompt):
        """The KV that a cache should restore, and the reply. Only whole pages are hits."""
        kept = None
        if length := in_memory.get_seq_length():
            if length % 16:
                in_memory.crop(-(length % 16))
            kept = chat.tensors_of(in_memory)
        arguments = {"attention_mask": torch.ones_like(prompt), "past_key_values": in_memory}
        return kept, model.generate(prompt, **arguments, **chat.GREEDY)

    with chat.open_cache(model, store) as cache:
        nothing = torch.empty(1, 0, dtype=torch.long, device=device)
        prompt = ask(nothing, "My name is Ada, and I keep bees near Lyon. What do bees eat?")
        _, history = answer_from_memory(prompt)
        assert torch.equal(cache.generate(prompt, **chat.GREEDY), history)

        # Another request takes every device page.
        cache.generate(torch.arange(16 * chat.PAGES, device=device)[None], max_new_tokens=1)
        prompt = ask(history, "And where do I keep them?")
        kept, history = answer_from_memory(prompt)
        assert same_bits(chat.tensors_of(cache.restore(prompt)), kept)
        assert cache.stats().host.hit_tokens == kept.shape[-2] >= 32
        assert torch.equal(cache.generate(prompt, **chat.GREEDY), history)

    prompt = ask(history, "What is my name?")
    kept, history = answer_from_memory(prompt)
    torch.save(prompt, tmp_path / "turn")
    run_python(chat.__file__, device, store, tmp_path / "turn")
    from_storage, restored, output = torch.load(tmp_path / "turn")
    assert from_storage == kept.shape[-2] >= 64
    assert same_bits(restored, kept)
    assert torch.equal(output, history)
    assert "Ada" in tokenizer.decode(output[0, prompt.shape[1] :])


def run_program(path, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [path, *arguments])
    runpy.run_path(str(ROOT / path), run_name="__main__")


@pytest.mark.download
def test_the_quick_start_hits_on_its_second_turn_and_after_a_restart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    hits = []
    for _ in range(2):
        run_program("examples/quick_start.py", monkeypatch=monkeypatch)
        hits += map(int, re.findall(r"(\d+) cached tokens", capsys.readouterr().out))
    assert hits[0] == 0
    assert len(hits) == 4
    assert min(hits[1:]) >= 32


def test_the_time_to_first_token_example_times_each_tier(device, monkeypatch, capsys):
    flags = ["--random", "tiny", "--tokens", "64", "--device", device, "--repeats", "1"]
    run_program("examples/time_to_first_token.py", *flags, monkeypatch=monkeypatch)
    rows = re.findall(r"^(\w[\w ]*?) +(\d+) +[\d.]+ ", capsys.readouterr().out, re.MULTILINE)
    assert rows == [
        ("no cache", "0"),
        ("miss", "0"),
        ("device", "64"),
        ("host", "64"),
        ("disk", "64"),
    ]


def test_the_eager_call_benchmark_runs(device, monkeypatch, capsys):
    flags = ["--device", device, "--calls", "2", "--max-pages", "16"]
    run_program("benchmarks/eager_calls.py", *flags, monkeypatch=monkeypatch)
    assert len(re.findall(r"^\(\d+, ", capsys.readouterr().out, re.MULTILINE)) == 15
