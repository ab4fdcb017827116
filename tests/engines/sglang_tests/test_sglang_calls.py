"""benchmarks/sglang_calls.py, whose rounds check their bytes."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "benchmarks/sglang_calls.py"


def test_the_call_benchmark_times_both_directions_of_each_shape():
    command = [sys.executable, SCRIPT, "--mib=4", "--rounds=1", "--page-sizes=16"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    lines = [json.loads(line) for line in printed.splitlines()]
    assert [line["case"] for line in lines] == [
        f"sglang_calls/page_first/{shape}/p16/{direction}/{figure}"
        for shape in ("8b", "70b", "mla")
        for direction in ("backup", "load")
        for figure in ("caller", "rate")
    ]
    assert all(line["value"] > 0 for line in lines)
