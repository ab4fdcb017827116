"""A shared pool against a PageIndex, on the traces beside the one that KVTIER_TRACE names."""

import hashlib
import json
import os
from pathlib import Path

import pytest

import kvtier
from host_client import play

PAGE_SIZE = 512  # the tokens of one of a trace's ids
PAGES = 2000


def read_requests(name):
    known = os.environ.get("KVTIER_TRACE")
    if not known or not (path := Path(known).with_name(name)).exists():
        pytest.skip(f"no {name} beside KVTIER_TRACE")
    with path.open() as lines:
        return [
            [
                hashlib.sha256(b"%d" % block).digest()
                for block in request["hash_ids"][: request["input_length"] // PAGE_SIZE]
            ]
            for request in map(json.loads, lines)
        ]


@pytest.mark.parametrize("trace", ["conversation_trace.jsonl", "agent_trace.jsonl"])
def test_eight_clients_get_the_hits_of_one_index_and_status_estimates_other_sizes(machine, trace):
    def ratio(hits, first=0):
        return sum(hits[first:]) / sum(map(len, requests[first:]))

    requests = read_requests(trace)
    machine.serve(pages=PAGES)
    clients = [machine.peer(page_size=PAGE_SIZE) for _ in range(8)]
    shared = [clients[turn % 8].play(keys) for turn, keys in enumerate(requests)]
    alone = {}
    for name, pages in (("with_half", PAGES // 2), ("as_it_is", PAGES), ("with_twice", 2 * PAGES)):
        index = kvtier.PageIndex(pages, page_size=PAGE_SIZE)
        alone[name] = [play(index, keys) for keys in requests]

    assert ratio(alone["as_it_is"]) > 0.1
    assert ratio(shared) == pytest.approx(ratio(alone["as_it_is"]), abs=0.01)
    pool = machine.pool()
    assert (pool["pages"], pool["engines"], pool["held_pages"]) == (PAGES, 8, 0)
    assert (pool["memory_hits"], pool["requested_pages"]) == (sum(shared), sum(map(len, requests)))
    # The estimate is of recent requests.
    recent = {name: ratio(hits, len(requests) // 2) for name, hits in alone.items()}
    assert pool["estimated_hit_ratio"] == pytest.approx(recent, abs=0.01)
