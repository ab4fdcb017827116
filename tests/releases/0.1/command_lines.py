"""command_lines.py REPLAY BENCH: the command lines of release 0.1.

cpp/main.cc describes the environment. The release wrote data/replay-disk with STORED below and
`--store file://DIR?size=1MiB`.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

REPLAY, BENCH = (Path(program).resolve() for program in sys.argv[1:])
DATA = Path(__file__).resolve().parent / "data"
SCRATCH = Path(os.environ["SCRATCH"]).resolve()

# The third request repeats 64 tokens of the first, and the fourth 64 of the third.
TRACE = """\
{"timestamp": 0, "input_length": 70, "output_length": 3, "hash_ids": [1, 2, 3]}
{"timestamp": 5, "input_length": 90, "output_length": 2, "hash_ids": [4, 5, 6]}
{"timestamp": 9, "input_length": 75, "output_length": 4, "hash_ids": [1, 2, 7]}
{"timestamp": 9, "input_length": 66, "output_length": 1, "hash_ids": [1, 2, 8]}
"""
TRACED = "--trace trace.jsonl --trace-block 32"
# The device has room for one request.
SERIAL = f"{TRACED} --device cpu --concurrency 1 --device-pages 6"
STORED = f"{SERIAL} --prompts-only --limit 2"

NUMBER = (int, float)
OPTIONAL = (int, float, type(None))
SETTINGS = {
    str: "workload model",
    list: "warnings",
    int: "tp layers page_size page_bytes requests input_tokens",
}
RESULTS = {
    str: "device device_description eviction backup_policy",
    int: """device_pages host_pages concurrency output_tokens steps device_hit_tokens
        host_hit_tokens storage_hit_tokens device_evictions host_evictions dropped_backups
        stored_pages dropped_stores failed_stores fetched_pages failed_fetches verified_pages
        mismatched_pages""",
    NUMBER: "seconds hit_ratio",
    dict: "load backup",
}
DIRECTION = {
    int: "transfers bytes direct_bytes staged_bytes mapped_bytes",
    NUMBER: "mean_run_pages busy_seconds",
    OPTIONAL: "busy_gb_per_s ceiling_gb_per_s ceiling_ratio",
}
POINT = {str: "eviction", int: "host_pages host_bytes hit_tokens", NUMBER: "hit_ratio"}


def start(program, line, stdin):
    command = [program, *shlex.split(line)]
    return subprocess.run(command, cwd=SCRATCH, input=stdin, capture_output=True, encoding="utf-8")


def run(program, line, stdin="", status=0):
    done = start(program, line, stdin)
    assert done.returncode == status, f"{line}: status {done.returncode}\n{done.stderr}"
    return done.stdout


def check_keys(result, kinds):
    for kind, keys in kinds.items():
        for key in keys.split():
            assert key in result and isinstance(result[key], kind), f"{key} in {result}"


def report(line, stdin, expected):
    result = json.loads(run(REPLAY, f"{line} --json", stdin))
    check_keys(result, SETTINGS)
    for key, value in expected.items():
        assert result[key] == value, f"{line}: {key} is {result[key]}, not {value}"
    return result


def replay(line, stdin="", **expected):
    result = report(line, stdin, expected)
    check_keys(result, RESULTS)
    for direction in (result["load"], result["backup"]):
        check_keys(direction, DIRECTION)
        paths = ("direct_bytes", "staged_bytes", "mapped_bytes")
        assert direction["bytes"] >= sum(direction[path] for path in paths)
    hits = sum(result[f"{tier}_hit_tokens"] for tier in ("device", "host", "storage"))
    assert abs(result["hit_ratio"] - hits / result["input_tokens"]) < 1e-3, result
    assert result["verified_pages"] == hits // result["page_size"], result
    assert result["mismatched_pages"] == 0, result
    return result


def sweep(line, stdin="", **expected):
    result = report(line, stdin, expected)
    assert result["sweep"]
    for point in result["sweep"]:
        check_keys(point, POINT)
        assert point["host_bytes"] == point["host_pages"] * result["page_bytes"]
    return result


def traffic():
    result = replay(
        SERIAL,
        device="cpu",
        model="tiny",
        concurrency=1,
        requests=4,
        input_tokens=301,
        output_tokens=10,
        device_hit_tokens=64,
        host_hit_tokens=64,
        backup_policy="write-through",
        eviction="learned",
    )
    assert result["load"]["bytes"] == 4 * 1024 and result["backup"]["bytes"] >= 9 * 1024
    replay(f"{SERIAL} --limit 3 --prompts-only", requests=3, input_tokens=235, output_tokens=0)
    replay("--trace - --trace-block=32 --device=cpu --device-pages=64", TRACE, requests=4)
    loose = '\ufeff// comment\r\n\r\n{"hash_ids": [1, 2], "input_length": "513", "more": null}\r\n'
    replay("--trace - --prompts-only --device cpu --device-pages 64", loose, input_tokens=513)

    chats = replay("--device cpu --model tiny --limit 20 --concurrency 4", requests=20)
    assert chats["hit_ratio"] > 0
    assert run(REPLAY, "--device auto --limit 1 --device-pages 128")
    assert "--trace" in run(REPLAY, "--help") and "--trace" in run(REPLAY, "-h")


def policies():
    for eviction, backup in (("lru", "write-back"), ("learned", "write-through")):
        line = f"{SERIAL} --eviction {eviction} --backup {backup}"
        replay(line, eviction=eviction, backup_policy=backup, host_hit_tokens=64)
    replay(f"{SERIAL} --backup selective", backup_policy="selective", device_hit_tokens=64)
    replay(f"{SERIAL} --eviction LRU --backup WRITE_BACK", eviction="lru")


def sizes():
    pools = f"{TRACED} --device cpu"  # a page takes 1 KiB
    replay(f"{pools} --device-pages 32 --host-pages 100", device_pages=32, host_pages=100)
    replay(f"{pools} --device-size 64KiB --host-size 1.5m", device_pages=64, host_pages=1536)
    replay(f"{pools} --device-size 1 MB --host-size '2 mib'", device_pages=976, host_pages=2048)
    replay(f"{pools} --device-size 65536 --host-size 128k", device_pages=64, host_pages=128)

    expected = {"7": 7, "1e2": 100, "2048B": 2, "8KiB": 8, "512kB": 500, "3M": 3072, "1Mi": 1024}
    expected |= {"0.25GiB": 1 << 18, "0.125g": 1 << 17, "0.128 GB": 125_000}
    points = sweep(f"{TRACED} --eviction lru --sweep '{','.join(expected)}'")["sweep"]
    assert sorted(point["host_pages"] for point in points) == sorted(expected.values())

    points = sweep(f"{TRACED} --model llama-70b --page-size 512 --sweep 1TiB,1.5T,2TB,0.001PB")
    pages = {int(size) // (327_680 * 512) for size in (2**40, 1.5 * 2**40, 2e12, 1e12)}
    assert {point["host_pages"] for point in points["sweep"]} == pages


def models():
    shape = f"{TRACED} --sweep 16 --page-size 1"
    for name, layers, token_bytes in (
        ("tiny", 2, 64),
        ("small", 8, 4096),
        ("llama-8b", 32, 131_072),
        ("llama-70b", 80, 327_680),
        ("deepseek-v3", 61, 70_272),
    ):
        sweep(f"{shape} --model {name}", layers=layers, page_bytes=token_bytes, warnings=[])
    sweep(f"{shape} --model llama-70b --tp 8", tp=8, page_bytes=40_960)

    gqa = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    gqa |= {"hidden_size": 32, "torch_dtype": "float32"}
    (SCRATCH / "model").mkdir()
    (SCRATCH / "model" / "config.json").write_text(json.dumps(gqa))
    replay(f"{SERIAL} --model model/config.json --tp 2", page_bytes=3072, host_hit_tokens=64)
    sweep(f"{shape} --model model", layers=3, page_bytes=384)
    mla = {"num_hidden_layers": 2, "kv_lora_rank": 24, "qk_rope_head_dim": 8, "index_head_dim": 12}
    line = f"{TRACED} --device cpu --device-pages 64 --model - --page-size 8"
    replay(line, json.dumps({"text_config": mla}), page_size=8, page_bytes=8 * 2 * (64 + 16))


def files():
    replay(f"{SERIAL} --timeline timeline.json")
    events = json.loads((SCRATCH / "timeline.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["cat"] for span in spans} >= {"compute", "loads", "backups"}
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)

    result = sweep(f"{TRACED} --sweep 2,64 --plot hits.svg", requests=4, input_tokens=301)
    hits = {(each["eviction"], each["host_pages"]): each["hit_tokens"] for each in result["sweep"]}
    assert hits["lru", 64] == hits["learned", 64] == 128 > hits["lru", 2]
    assert ElementTree.parse(SCRATCH / "hits.svg").getroot().tag.endswith("svg")
    assert run(REPLAY, f"{TRACED} --sweep 2,64")


def statuses():
    # The first two requests fill the host's 8 pages, and the third loads half of them.
    trace = "".join(f'{{"input_length": 65, "hash_ids": [{block}]}}\n' for block in (1, 2, 1))
    line = "--trace - --prompts-only --device cpu --concurrency 1 --device-pages 5 --host-pages 8"
    seen = set()
    for page in range(8):
        done = start(REPLAY, f"{line} --corrupt 2:{1024 * page + 5} --json", trace)
        seen.add((done.returncode, json.loads(done.stdout)["mismatched_pages"]))
    assert seen == {(0, 0), (1, 1)}, seen
    for bad in ("--no-such-flag", "--limit many", "--trace missing.jsonl", "--host-size large"):
        run(REPLAY, f"--device cpu {bad}", status=2)


def stores():
    def fill_and_reuse(*urls):
        line = STORED + "".join(f" --store '{url}'" for url in urls)
        replay(line, stored_pages=9, failed_stores=0, storage_hit_tokens=0)
        replay(line, fetched_pages=9, failed_fetches=0, storage_hit_tokens=144)

    folder = SCRATCH.as_uri()
    fill_and_reuse(f"{folder}/a?size=1MiB&direct_io=false&io_uring=false")
    for size in ("2048KiB", "0.01GiB", "0.00001TiB", "2000kB", "2MB", "0.01GB", "0.00001TB"):
        replay(f"{STORED} --store {folder}/a?size={size}", storage_hit_tokens=144)
    for size in ("2000000B", "2000000", "2e6"):
        replay(f"{STORED} --store {folder}/a?size={size}", storage_hit_tokens=144)
    fill_and_reuse(f"{folder}/near?size=2MiB", f"{folder}/far?size=4MiB")

    shutil.copytree(DATA / "replay-disk", SCRATCH / "stored")
    replay(f"{STORED} --store {folder}/stored?size=1MiB", storage_hit_tokens=144, stored_pages=0)

    if server := os.environ.get("OPEN_SERVER"):
        locked = os.environ["LOCKED_SERVER"]
        fill_and_reuse(f"redis://{server}")
        fill_and_reuse(f"{folder}/b?size=1MiB", f"valkey://{server}/3?expiry=1h30m")
        fill_and_reuse(f"redis://:secret@{locked}?expiry=30m&timeout=20000ms&connections=1")
        fill_and_reuse(f"redis://engine:p%40ss%2Fword@{locked}/1?prefix=replay:")


def bench():
    listed = run(BENCH, "--list --filter ^cache/").splitlines()
    assert listed and all(line.startswith("cache/") for line in listed)
    run(BENCH, "--filter '^cache/request$' --device cpu --json bench.jsonl")
    result = json.loads((SCRATCH / "bench.jsonl").read_text())
    check_keys(result, {str: "case unit", NUMBER: "value", OPTIONAL: "baseline ratio"})
    assert result["case"] == "cache/request" and result["value"] > 0


if __name__ == "__main__":
    (SCRATCH / "trace.jsonl").write_text(TRACE)
    for part in (traffic, policies, sizes, models, files, statuses, stores, bench):
        part()
