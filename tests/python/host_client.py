"""A client of the server that checks its bytes. As a program it obeys a `host_support.Peer`.

It must not import torch, which would make each such process seconds slower to start.
"""

import contextlib
import fcntl
import hashlib
import os
import pickle
import signal
import stat
import sys
import termios
import threading
import time

import kvtier

PAGE = 4096
PATIENCE = 60  # seconds that a busy machine may take for anything
GEOMETRY = kvtier.KvGeometry.mha(layers=2, kv_heads=2, head_dim=16, dtype="float16", page_size=16)


def topic(name, pages):
    """The keys of a prompt."""
    return [hashlib.sha256(f"{name} {n}".encode()).digest() for n in range(pages)]


def content(key, size=PAGE):
    return hashlib.shake_128(key).digest(size)


def eventually(condition, pause=0.005):
    """The first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {PATIENCE} s"
        time.sleep(pause)
    return result


def play(index, keys):
    """One request to a PageIndex or a HostCache, with no bytes. Returns its hits."""
    hits = len(index.hold(keys))
    index.publish(index.reserve(keys).keys)
    index.touch(keys)
    index.release(keys[:hits])
    return hits


class Client:
    """A HostCache, and what the processes of an engine do with one."""

    def __getattr__(self, name):
        return getattr(self.__dict__.get("cache"), name)

    def connect(self, socket, **options):
        options = {"page_bytes": PAGE, "timeout": PATIENCE, **options}
        self.cache = kvtier.HostCache.connect(socket, **options)

    def fill(self, keys, pages):
        for key, page in zip(keys, pages, strict=True):
            self.page(page)[:] = content(key, self.page_bytes)

    def check(self, keys, pages):
        for key, page in zip(keys, pages, strict=True):
            right = bytes(self.page(page)) == content(key, self.page_bytes)
            assert right, f"page {page} has wrong bytes"

    def write(self, keys):
        """Publishes what it can of `keys`, and returns how many."""
        fresh = self.reserve(keys)
        self.fill(fresh.keys, fresh.pages)
        self.publish(fresh.keys)
        return len(fresh.keys)

    def read(self, keys):
        """Checks the leading hits, and returns how many."""
        pages = self.hold(keys)
        self.check(keys[: len(pages)], pages)
        self.release(keys[: len(pages)])
        return len(pages)

    def fetch(self, keys):
        """The same with the stores."""
        with self.start_fetch(keys) as fetch:
            fetch.wait(PATIENCE)
            return self.read(keys)

    def room(self):
        """How many pages it could reserve, which evicts them."""
        fresh = self.reserve(topic("room", self.stats().pages))
        self.abandon(fresh.keys)
        return len(fresh.keys)

    def play(self, keys):
        return play(self.cache, keys)

    def get(self, name):
        return getattr(self, name)

    def has_imported(self, module):
        return module in sys.modules

    def become(self, user, groups):
        os.setgroups(groups)
        os.setgid(user)
        os.setuid(user)

    def keep_writing(self, pages, *, fork):
        """Closes the cache, while a thread or a child counts in `pages`. Returns that process."""
        views = [self.page(page) for page in pages]

        def count():
            while True:
                for view in views:
                    view[:8] = time.monotonic_ns().to_bytes(8, "little")
                time.sleep(0.001)

        writer = os.fork() if fork else os.getpid()
        if writer == 0:
            count()
        if fork:
            views.clear()
        else:
            threading.Thread(target=count, daemon=True).start()
        self.close()
        return writer

    def stop_in_a_message(self):
        """Stops this process with part of a request sent. The server must not be reading."""

        def unread_bytes():
            for descriptor in range(3, 64):
                with contextlib.suppress(OSError):
                    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                        count = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
                        yield int.from_bytes(count, sys.byteorder)

        more_than_a_socket_takes = [bytes(32)] * (1 << 19)
        call = threading.Thread(target=self.lookup, args=[more_than_a_socket_takes])
        call.start()
        eventually(lambda: max(unread_bytes()) > 1000)
        os.kill(os.getpid(), signal.SIGSTOP)
        call.join()

    def become_worker(self, pages):
        """Makes a device pool of `pages` pages of GEOMETRY, and a TransferEngine."""
        import numpy

        self.planes = [numpy.zeros((pages, 16, 2, 16), "float16") for _ in GEOMETRY.planes]
        pool = kvtier.DevicePool.borrow(GEOMETRY, self.planes)
        self.engine = kvtier.TransferEngine(pool, self.host_pool(pool))

    def load(self, pages, layers=None):
        self.engine.load(pages, range(len(pages)), layers=layers).synchronize(PATIENCE)

    def device_pages(self):
        return [b"".join(row.tobytes() for row in page) for page in zip(*self.planes, strict=True)]


def obey():
    client = Client()
    while sys.stdin.buffer.peek():
        name, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            outcome = getattr(client, name)(*arguments, **options)
        except Exception as error:
            outcome = error
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    obey()
