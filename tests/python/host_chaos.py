"""Kills busy clients and their server at random.

    host_chaos.py FOLDER SEED CLIENT_KILLS SERVER_KILLS

It is a program of its own, with no threads and no torch, so that forking a client is safe and
quick. It prints its counts as JSON, and fails at a wrong byte, a hang or a page that stays held.
"""

import contextlib
import json
import mmap
import os
import random
import signal
import subprocess
import sys
import time
import traceback

import kvtier
from host_client import PAGE, PATIENCE, Client, eventually, topic
from host_support import status
from kvtier._command import EXECUTABLE

CLIENTS = 8
POOL_PAGES = 96
TOPICS = [topic(name, 12) for name in range(24)]
GARBAGE = b"\xa5" * PAGE


def serve_request(client, chance):
    """Returns the pages that it has checked."""
    keys = chance.choice(TOPICS)[: chance.randint(1, 12)]
    if chance.random() < 0.1:
        with client.start_fetch(keys) as fetch:
            fetch.wait(PATIENCE)
    pages = client.hold(keys)
    held = keys[: len(pages)]
    fresh = client.reserve(keys)
    written = checked = 0
    with contextlib.suppress(kvtier.UnavailableError):
        client.check(held, pages)
        for page in fresh.pages:
            client.page(page)[:] = GARBAGE
        # The rest is abandoned, with garbage that nobody may ever read.
        wanted = len(fresh.keys) if chance.random() < 0.8 else chance.randint(0, len(fresh.keys))
        client.fill(fresh.keys[:wanted], fresh.pages[:wanted])
        client.touch(keys)
        client.check(held, pages)
        client.check(fresh.keys[:wanted], fresh.pages[:wanted])
        written, checked = wanted, len(pages)
    client.publish(fresh.keys[:written])
    client.abandon(fresh.keys[written:])
    client.release(held)
    return checked


class Chaos:
    def __init__(self, folder, seed):
        self.socket = f"{folder}/socket"
        self.store = f"file://{folder}/disk?size=8MiB"
        self.chance = random.Random(seed)
        self.checked = memoryview(mmap.mmap(-1, 8 * CLIENTS)).cast("q")  # hits, by slot
        self.clients = {}
        self.server = None

    def start_server(self):
        flags = ["--socket", self.socket, "--size", f"{POOL_PAGES * PAGE}B", "--store", self.store]
        self.server = subprocess.Popen(
            [EXECUTABLE, "serve", "--json", *flags], stdout=subprocess.PIPE
        )
        with self.server.stdout as lines:
            assert json.loads(lines.readline())["ready"]

    def kill_server(self):
        self.server.kill()
        assert self.server.wait() == -signal.SIGKILL, "the server had ended by itself"

    def start_client(self, slot):
        seed = self.chance.random()
        if child := os.fork():
            self.clients[slot] = child
            return
        try:
            self.be_client(slot, random.Random(seed))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def be_client(self, slot, chance):
        client = Client()
        while "cache" not in vars(client):
            with contextlib.suppress(kvtier.UnavailableError):
                client.connect(self.socket, attachment=str(os.getpid()))
        while True:
            self.checked[slot] += serve_request(client, chance)
            if not client.connected:
                time.sleep(0.001)

    def kill_client(self, slot):
        child = self.clients.pop(slot)
        os.kill(child, signal.SIGKILL)
        ended = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert ended == -signal.SIGKILL, f"a client had ended by itself, with {ended}"

    def await_hits(self, of_all):
        before = self.checked.tolist()

        def have_come():
            assert os.waitpid(-1, os.WNOHANG)[0] == 0, "a process has ended by itself"
            news = [now > then for now, then in zip(self.checked, before, strict=True)]
            return all(news) if of_all else any(news)

        eventually(have_come, pause=0.0005)

    def engines(self):
        return {int(engine["attachment"]) for engine in status(self.socket)["engines"]}

    def run(self, client_kills, server_kills):
        self.start_server()
        for slot in range(CLIENTS):
            self.start_client(slot)
        # The last server too must see many clients die.
        server_turns = set(self.chance.sample(range(client_kills * 9 // 10), server_kills))
        for turn in range(client_kills):
            self.await_hits(of_all=False)
            slot = self.chance.randrange(CLIENTS)
            self.kill_client(slot)
            self.start_client(slot)
            if turn in server_turns:
                eventually(lambda: self.engines() <= set(self.clients.values()))
                self.kill_server()
                self.start_server()
                self.await_hits(of_all=True)
        self.await_hits(of_all=True)
        for slot in range(CLIENTS):
            self.kill_client(slot)

        eventually(lambda: not self.engines())
        last = Client()
        last.connect(self.socket)
        eventually(lambda: status(self.socket)["pools"][0]["held_pages"] == 0)
        stats = last.stats()
        left = sum(last.read(keys) for keys in TOPICS)
        report = {
            "checked": sum(self.checked),
            "left": left,
            "pages": stats.pages,
            "free_or_evictable": stats.free_pages + stats.evictable_pages,
            "room": last.room(),
        }
        self.kill_server()
        return report


if __name__ == "__main__":
    folder, seed, client_kills, server_kills = sys.argv[1], *map(int, sys.argv[2:])
    print(json.dumps(Chaos(folder, seed).run(client_kills, server_kills)))
