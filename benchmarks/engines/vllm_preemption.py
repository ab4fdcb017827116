"""The scenario that needs vLLM's endpoints for pausing and preempting."""

import time
from concurrent.futures import ThreadPoolExecutor

from harness import Failure, Figures
from interfaces import Answer
from load import make_prompt
from scenarios import PROMPT_TOKENS, REPLY_TOKENS, Rig, check_same

# So long that the request is still running when it is to be preempted.
LONG_REPLY_TOKENS = 768


def preemption(rig: Rig) -> Figures:
    """A request is preempted, loses its pages on the GPU, and goes on from the host's.

    It then computes its reply so far in one step, and so does the request that it is compared with.
    """
    engine, prompt, answer = rig.engine, make_prompt("preemption", PROMPT_TOKENS), Answer()
    engine.forget_device_cache()
    before = engine.counters()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.complete_exactly, prompt, LONG_REPLY_TOKENS, into=answer)
        while len(answer.tokens) < 8 and not reply.done():
            time.sleep(0.001)
        engine.post("/pause?mode=keep&clear_cache=false")
        try:
            time.sleep(1)  # for the tokens that are on their way here
            done = len(answer.tokens)
            engine.post("/reset_prefix_cache?reset_running_requests=true")
            engine.probe("wipe_cache")
        finally:
            engine.post("/resume")
        reply.result()
    moved = engine.counters() - before
    if moved["preemptions"] != 1 or not moved["load_bytes"]:
        raise Failure(f"no request was preempted and then loaded: {dict(moved)}")

    engine.complete(prompt, salt="twin")
    rest = min(REPLY_TOKENS, LONG_REPLY_TOKENS - done)
    twin = engine.complete_exactly(prompt + answer.tokens[:done], rest, salt="twin")
    check_same(answer.reply[done : done + rest], twin.reply)
    return {"preempted_after": done, "load_bytes": moved["load_bytes"]}
