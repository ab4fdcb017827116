"""The load generator. Prompts are seeded token ids, so that every engine gets the same."""

import json
import random
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from interfaces import PAGE_TOKENS, Answer, Engine

VOCABULARY = range(100, 1000)
# Past the last full page, so that every kind of hit leaves the same tokens to compute.
_TAIL = 8


@dataclass(frozen=True)
class Request:
    conversation: int
    prompt: list[int]


def make_prompt(seed: str, tokens: int) -> list[int]:
    """A prompt of which `tokens` can be a hit."""
    return random.Random(seed).choices(VOCABULARY, k=tokens + _TAIL)


def read_trace(path: Path, count: int) -> list[Request]:
    """The first requests of a trace, with a page for each id. Raises OSError or ValueError.

    A conversation is known by its first id, and numbered in the order of arrival.
    """
    pages: dict[int, list[int]] = {}
    conversations: dict[int, int] = {}
    requests = []
    with path.open() as lines:
        for number, line in enumerate(islice(lines, count), 1):
            try:
                ids = json.loads(line)["hash_ids"]
                for new in set(ids) - pages.keys():
                    pages[new] = random.Random(new).choices(VOCABULARY, k=PAGE_TOKENS)
                conversation = conversations.setdefault(ids[0], len(conversations))
            except (LookupError, TypeError, ValueError):
                raise ValueError(f"line {number} of {path} has no list of hash_ids") from None
            requests.append(Request(conversation, [token for i in ids for token in pages[i]]))
    if len(requests) < count:
        raise ValueError(f"{path} has {len(requests)} requests, and {count} are needed")
    return requests


def play(
    routed: Sequence[tuple[Engine, Request]], tokens: int, in_flight: int, salt: str | None
) -> list[Answer]:
    """Whenever there is room, sends the earliest request whose conversation has none in flight."""
    waiting = list(routed)
    running: dict[Future[Answer], int] = {}
    answers = []
    with ThreadPoolExecutor(in_flight) as pool:
        while waiting or running:
            free = (i for i, (_, r) in enumerate(waiting) if r.conversation not in running.values())
            if len(running) < in_flight and (place := next(free, None)) is not None:
                engine, request = waiting.pop(place)
                future = pool.submit(engine.complete, request.prompt, tokens, salt=salt)
                running[future] = request.conversation
                continue
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                del running[future]
                answers.append(future.result())
    return answers
