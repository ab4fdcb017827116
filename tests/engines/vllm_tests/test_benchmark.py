"""The commands of benchmarks/engines, with real servers around benchmark_worker.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = HERE.parents[2] / "benchmarks/engines"
WORKER = "--worker-cls=benchmark_worker.BenchmarkWorker"


def run(script, out, *flags):
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, FOLDER / script, "--out", out, "--deadline=1200", "--no-compile"]
    done = subprocess.run([*command, *flags, "--", WORKER], env=os.environ | {"PYTHONPATH": path})
    lines = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    assert [line for line in lines if "error" in line] == []
    assert done.returncode == 0
    return lines


def test_the_benchmark_compares_both_tiers_on_a_trace(tmp_path):
    # Four conversations of some 400 pages overflow the GPU, and fit on the host.
    trace = tmp_path / "trace.jsonl"
    turns = [range(1000 * (i % 4), 1000 * (i % 4) + 400 + i) for i in range(20)]
    trace.write_text("".join(json.dumps({"hash_ids": list(ids)}) + "\n" for ids in turns))
    agents, *copies = run(
        *("vllm_bench.py", tmp_path / "out", "--model=tiny", "--profile", "--policies=arc"),
        *("--trace", trace, "--requests=20", "--cases", "agents", "copies"),
    )

    assert (agents["case"], agents["against"], agents["interleaved"]) == (
        "vllm/agents",
        "arc",
        True,
    )
    reused = sum(len(ids) for ids in turns[:-4]) / sum(len(ids) for ids in turns)
    for side in agents["sides"].values():
        assert 0 < side["host_hit_ratio"] <= side["hit_ratio"] == round(reused, 4)
        (profile,) = side["profile"]
        assert 0 < profile["scheduler_share"] < 1 and 0 < profile["worker_share"] < 1
    assert len(copies) == 4
    # Five prompts of 4,096 tokens of 4 KiB, in each direction and for each tier.
    idle = [line for line in copies if line["case"].endswith("/idle")]
    assert [side["gb"] for line in idle for side in line["sides"].values()] == [0.084] * 4


def test_the_benchmark_times_copies_beside_long_prefills(tmp_path):
    loads, stores = run("vllm_bench.py", tmp_path, "--model=tiny", "--cases", "copies/prefill")
    # Five rounds of four hits of 4,096 tokens and six misses of 8,192, at 4 KiB a token.
    assert [side["gb"] for side in stores["sides"].values()] == [1.007] * 2
    assert [side["gb"] for side in loads["sides"].values()] == [0.336] * 2


def test_the_benchmark_times_packed_hits_beside_plain_ones(tmp_path):
    lines = run("vllm_bench.py", tmp_path, "--model=tiny", "--cases", "ttft_packed/32768")
    assert [(line["case"], *line["sides"]) for line in lines] == [
        ("vllm/ttft_packed/32768", "packed", "vllm"),
        ("vllm/ttft_packed/32768/plain", "packed", "kvtier"),
    ]


def test_the_check_passes_and_notices_a_spoilt_page(tmp_path):
    lines = run("vllm_check.py", tmp_path, "--variants", "gqa", "--packed", "--at-once=1")
    names = ["start", "host", "disk", "replica", "preemption", "spoilt"]
    assert [line["check"] for line in lines] == [
        f"vllm/{variant}/{name}" for variant in ("gqa", "gqa-packed") for name in names
    ]
    plain, packed = lines[: len(names)], lines[len(names) :]
    assert plain[0]["server_page_bytes"] < packed[0]["server_page_bytes"]
    assert all("after a device hit" in each[-1]["noticed"] for each in (plain, packed))
