"""The parts of benchmarks/engines that need no engine."""

import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks/engines"))

import cases
import workloads
from comparison import Case, Line, Side, compare, plan_heats, take_turns
from deployment import ReplicaSetup
from interfaces import Answer
from load import Request, play, read_trace


class ForgetfulEngine:
    """Has no host tier."""

    def __init__(self):
        self.lock, self.running, self.most, self.seen = threading.Lock(), [], 0, []

    def complete(self, prompt, tokens=1, *, salt=None):
        with self.lock:
            assert prompt[0] not in self.running
            self.running.append(prompt[0])
            self.most = max(self.most, len(self.running))
            self.seen.append(prompt)
        time.sleep(0.01)
        with self.lock:
            self.running.remove(prompt[0])
        return Answer(ttft_ms=1)

    complete_exactly = complete

    def forget_device_cache(self):
        pass

    def counters(self):
        return Counter()


def test_a_conversation_is_played_in_order_and_holds_up_no_other():
    engine = ForgetfulEngine()
    requests = [Request(c, [c, turn]) for c in range(6) for turn in range(5)]
    assert len(play([(engine, r) for r in requests], 1, in_flight=4, salt="")) == 30
    assert 1 < engine.most <= 4
    assert sorted(engine.seen, key=lambda prompt: prompt[0]) == [r.prompt for r in requests]
    assert sorted(engine.seen[:4]) != [[0, turn] for turn in range(4)]


def test_equal_ids_give_equal_pages(tmp_path):
    path = tmp_path / "trace"
    path.write_text('{"hash_ids": [7, 8]}\n{"hash_ids": [3]}\n{"hash_ids": [7, 9]}\n{}\n')
    first, other, second = read_trace(path, 3)
    assert [r.conversation for r in (first, other, second)] == [0, 1, 0]
    assert first.prompt[:16] == second.prompt[:16] and first.prompt[16:] != second.prompt[16:]
    with pytest.raises(ValueError, match="line 4"):
        read_trace(path, 4)


def test_a_workload_without_its_hits_gives_no_figure():
    deployment = SimpleNamespace(engines=[ForgetfulEngine()], token_bytes=1)
    deployment.kill_engines = deployment.launch = deployment.wait_until_warm = lambda: None
    sides = {
        "kvtier": workloads.host_hits(deployment, 64),
        "restart": workloads.restart(deployment, 64, "host"),
        "agents": workloads.agents(deployment, [Request(0, [1])], salt=""),
        "none": workloads.restart(deployment, 64, None),
    }
    results = dict(take_turns(sides))
    assert "0 were host hits" in results["restart"]["error"]
    assert results["agents"] == {"error": "no request had a host hit"}
    assert results["none"]["value"] == 1
    assert compare(Line("ttft", "ms", ["none"]), results) == {
        "case": "ttft",
        "error": "kvtier: of 960 tokens, 0 were host hits and 0 were loaded",
    }


def test_the_baseline_is_the_best_policy():
    results = {"kvtier": {"value": 6}, "lru": {"value": 4}, "arc": {"value": 3}}
    line = compare(Line("agents", "requests/s", ["lru", "arc"]), results)
    assert (line["baseline"], line["against"], line["ratio"]) == (4, "lru", 1.5)
    assert compare(Line("ttft", "ms", ["lru", "arc"]), results)["against"] == "arc"


@pytest.mark.parametrize(
    ("name", "ratios"),
    [
        ("ttft_packed/32768", {"": 6 / 12, "/plain": 6 / 8}),
        ("ttft/2048", {"": 8 / 10, "/packed": 6 / 8}),
        ("restart", {"": 8 / 12, "/disk": 8 / 80, "/packed": 6 / 8}),
    ],
)
def test_packed_pages_are_one_more_side_with_the_same_sizes(name, ratios):
    setup = partial(ReplicaSetup, None, None, "8b", ())
    contest = cases.Contest("x", setup, "kvtier", ["default", "tuned"], ["disk"], [])
    case = cases.beside_packed(cases.make_case(name, contest, []))
    assert [label for label, side in case.sides.items() if side.setup.packed] == ["packed"]
    plain, packed = (vars(case.sides[label].setup) for label in ("kvtier", "packed"))
    assert packed == plain | {"packed": True}
    times = {"packed": 6, "kvtier": 8, "tuned": 10, "default": 12, "disk": 80}
    results = {label: {"value": times[label]} for label in case.sides}
    found = {line.name: compare(line, results)["ratio"] for line in case.lines}
    assert found == {f"x/{name}{end}": round(ratio, 4) for end, ratio in ratios.items()}


def test_cases_share_engines_and_are_split_only_if_they_must_be():
    @dataclass(frozen=True)
    class Setup:
        name: str
        replicas: int

    def case(name, sides, replicas=1):
        return Case(name, {side: Side(Setup(side, replicas), None) for side in sides}, [])

    cases = [case("a", "kv"), case("b", "kn"), case("c", "svd"), case("d", "xyz", replicas=2)]
    heats = [{c.name: "".join(sides) for c, sides in h.items()} for h in plan_heats(cases, 4)]
    assert heats == [{"a": "kv", "b": "kn"}, {"c": "svd"}, {"d": "xy"}, {"d": "z"}]
    with pytest.raises(ValueError, match="d needs more"):
        plan_heats(cases, 1)
