"""A shared host cache whose clients and server die, stall and misbehave."""

import contextlib
import ctypes
import json
import os
import random
import re
import select
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import host_chaos
import kvtier
from host_client import GEOMETRY, PAGE, PATIENCE, content, eventually, topic
from host_support import Process, command, http_get, stays
from support import refused


def memory_of(server):
    """A path to the server's shared memory."""

    def the_only_one():  # it has a second descriptor while it sends one
        links = Path(f"/proc/{server.pid}/fd").iterdir()
        with contextlib.suppress(FileNotFoundError):
            found = [link for link in links if "memfd:kvtier" in os.readlink(link)]
            return len(found) == 1 and found[0]

    return eventually(the_only_one)


def watch_for_freeing(machine, file):
    """A function that tells whether the kernel has freed that file, which nobody has then."""
    libc, delete_self = ctypes.CDLL(None), 0x400
    watch = libc.inotify_init1(os.O_CLOEXEC)
    machine.callback(os.close, watch)
    assert libc.inotify_add_watch(watch, bytes(file), delete_self) > 0
    events = select.poll()
    events.register(watch, select.POLLIN)
    return lambda: bool(events.poll(0))


def test_pages_outlive_their_killed_writer_and_are_never_copied(machine):
    server = machine.serve(pages=64)
    keys = topic("prompt", 64)
    a = machine.peer()
    written = a.reserve(keys).pages
    a.fill(keys, written)
    a.publish(keys)
    a.process.end()

    b = machine.peer()
    assert b.hold(keys) == written
    b.check(keys, written)

    # What changes in the server's memory changes for a reader, with no call between.
    view = machine.client().page(written[5])
    with memory_of(server).open("r+b", buffering=0) as memory:
        memory.seek(memory.read().index(content(keys[5])))
        memory.write(b"one copy")
    assert view[:8] == b"one copy"
    with pytest.raises(AssertionError, match="wrong bytes"):
        b.check(keys, written)


@pytest.mark.parametrize("writer", ["itself", "worker", "forked child"])
def test_reserved_pages_go_to_nobody_until_their_last_writer_has_exited(machine, writer):
    machine.serve(pages=8)
    a, b = machine.peer(attachment="a"), machine.client()
    pages = a.reserve(topic("a", 8)).pages
    assert len(pages) == 8
    source = machine.peer(attachment="a") if writer == "worker" else a
    writing = source.keep_writing(pages, fork=writer == "forked child")
    if writer != "itself":
        a.close()
        a.process.end()

    assert stays(lambda: b.room() == 0)
    before = bytes(b.page(pages[7]))
    eventually(lambda: bytes(b.page(pages[7])) != before)
    assert b.room() == 0

    os.kill(writing, signal.SIGKILL)
    eventually(lambda: b.room() == 8)
    assert b.write(topic("b", 8)) == 8
    assert stays(lambda: b.read(topic("b", 8)) == 8, 0.05)


def test_a_worker_ends_its_load_after_its_scheduler_is_killed(machine):
    machine.serve(pages=16)
    keys = topic("a", 16)
    scheduler, worker = machine.peer(attachment="a"), machine.peer(attachment="a")
    b = machine.client()
    b.write(keys)
    pages = scheduler.hold(keys)
    worker.become_worker(16)
    worker.load(pages, range(0, 1))
    scheduler.process.end()

    assert stays(lambda: b.write(topic("b", 16)) == 0)
    worker.load(pages, range(1, 2))
    assert worker.device_pages() == [content(key) for key in keys]
    assert b.room() == 0

    worker.process.end()
    assert sorted(eventually(lambda: b.reserve(topic("b", 16)).pages)) == sorted(pages)


def test_a_hit_stays_while_another_fills_the_pool_and_is_let_go_if_never_loaded(machine):
    machine.serve(pages=32)
    loaded, dropped, forgotten = (topic(name, 8) for name in ("loaded", "dropped", "forgotten"))
    a, b = machine.peer(), machine.client()
    for keys in (loaded, dropped, forgotten):
        b.write(keys)
    pages, _, _ = (a.hold(keys) for keys in (loaded, dropped, forgotten))

    assert [b.write(topic(n, 32)) for n in range(4)] == [8] * 4
    a.become_worker(8)
    a.load(pages)
    assert a.device_pages() == [content(key) for key in loaded]

    a.release(loaded)
    assert b.room() == 16
    a.release(dropped)
    assert b.room() == 24
    a.process.stdin.close()  # it exits in good order
    eventually(lambda: b.room() == 32)


@pytest.mark.parametrize("shards", ["own", "equal"])
def test_no_rank_loads_a_shard_that_a_late_rank_has_not_written(machine, shards):
    machine.serve()
    geometry = GEOMETRY if shards == "own" else kvtier.KvGeometry.mla(layers=1)
    early_keys, late_keys = (
        kvtier.PageHasher(kvtier.ModelIdentity(rank=rank, ranks=2), geometry).keys(range(8 * 16))
        for rank in range(2)
    )
    assert (early_keys == late_keys) == (shards == "equal")
    early, late = machine.peer(attachment="writer"), machine.peer(attachment="writer")
    first, second = machine.client(attachment="reader"), machine.client(attachment="reader")

    fresh = late.reserve(late_keys)
    late.fill(late_keys[:4], fresh.pages[:4])
    early_pages = 8 if shards == "own" else 0
    assert early.write(early_keys) == early_pages
    assert stays(lambda: (first.read(early_keys), second.read(late_keys)) == (early_pages, 0), 1)
    assert second.hold_each(late_keys) == [None] * 8

    late.fill(late_keys[4:], fresh.pages[4:])
    late.publish(late_keys)
    assert (first.read(early_keys), second.read(late_keys)) == (8, 8)


def test_a_client_that_is_stopped_in_a_message_holds_up_nobody_and_keeps_only_its_share(machine):
    server = machine.serve("--hold-share", "25%", pages=64)
    keys = topic("a", 16)
    a, b = machine.peer(attachment="a"), machine.client()
    assert (b.write(keys), b.write(topic("more", 16))) == (16, 16)
    pages = a.hold(keys)
    assert (len(pages), a.hold(topic("more", 16)), a.room()) == (16, [], 0)

    server.pause()
    a.start("stop_in_a_message")
    a.process.await_pause()
    server.resume()

    others = [b, machine.client(), machine.client()]
    for n in range(100):
        assert others[n % 3].write(topic(n, 16)) == 16
        assert others[(n + 1) % 3].read(topic(n, 16)) == 16
    assert [len(each.reserve(topic(each, 16)).pages) for each in others] == [16] * 3
    held = {engine["attachment"]: engine["held_pages"] for engine in machine.status()["engines"]}
    assert held["a"] == 16

    a.process.resume()
    a.result()
    a.check(keys, pages)
    assert a.read(keys) == 16


def test_each_key_has_one_writer_and_what_is_abandoned_can_be_reserved_again(machine):
    server = machine.serve(pages=256)
    peers = [machine.peer(), machine.peer()]
    for attempt in range(10):
        keys = topic(attempt, 100)
        server.pause()
        for peer in peers:
            peer.start("reserve", keys)
        server.resume()
        one, other = (peer.result() for peer in peers)
        assert sorted(one.keys + other.keys) == sorted(keys)
        assert len({*one.pages, *other.pages}) == 100
        peers[0].abandon(one.keys)
        peers[1].abandon(other.keys)

    # A call is served whole, so only a head start gives each a part.
    a, b = peers
    of_a, of_b = a.reserve(keys[:40]), b.reserve(keys)
    assert (of_a.keys, of_b.keys) == (keys[:40], keys[40:])
    b.fill(of_b.keys, of_b.pages)
    b.publish(of_b.keys)
    assert (b.lookup(keys), b.hold(keys)) == (0, [])
    a.abandon(of_a.keys)
    assert (b.lookup(keys), b.hold(keys)) == (0, [])

    again = b.reserve(keys)
    assert again.keys[:40] == keys[:40]
    b.fill(again.keys, again.pages)
    b.publish(again.keys[:20])
    assert a.read(keys) == 20
    b.publish(again.keys[20:])
    assert a.read(keys) == 100


def test_idle_clients_give_a_killed_servers_memory_back_and_attach_to_the_next(machine):
    """SharedPool, in C++, has the load that is held meanwhile."""
    server = machine.serve(pages=64)
    is_freed = watch_for_freeing(machine, memory_of(server))
    keys = topic("prompt", 16)
    idle, viewer = machine.peer(), machine.client()
    idle.write(keys)
    idle.become_worker(16)
    old = idle.hold(keys)
    idle.load(old)
    view = viewer.page(viewer.hold(keys)[0])

    server.end()
    assert (viewer.lookup(keys), viewer.hold(keys), viewer.connected) == (0, [], False)
    assert viewer.reserve(topic("new", 4)).unplaced == 4
    viewer.release(keys)
    assert stays(lambda: view == content(keys[0]) and not is_freed(), 0.1)
    view.release()
    eventually(is_freed)

    machine.serve(pages=64)
    eventually(lambda: len(machine.status()["engines"]) == 2)
    eventually(lambda: viewer.connected and idle.get("connected"))
    idle.release(keys)
    fresh = topic("new", 16)
    assert (viewer.lookup(keys), viewer.write(fresh)) == (0, 16)
    with pytest.raises(kvtier.UnavailableError):
        viewer.page(old[0])
    with pytest.raises(kvtier.UnavailableError):
        idle.load(old)

    def has_loaded(pages):
        with contextlib.suppress(kvtier.UnavailableError):  # until it has pinned the new pool
            idle.load(pages)
            return True

    new = idle.hold(fresh)
    eventually(lambda: has_loaded(new))
    assert idle.device_pages() == [content(key) for key in fresh]


def test_a_live_socket_is_refused_and_one_that_a_killed_server_left_is_taken(machine):
    first = machine.serve("--store", machine.disk())
    keys = topic("prompt", 8)
    client = machine.client()
    client.write(keys)
    pages = client.hold(keys)

    for stopped in (False, True):
        if stopped:
            first.pause()
        second = machine.serve("--store", machine.disk(), ready=False)
        assert second.wait(PATIENCE) == 3
        assert f"a server is running on {machine.socket} already" in second.log()
        first.resume()
        client.check(keys, pages)
        assert (client.read(keys), machine.client().read(keys)) == (8, 8)

    first.end()
    assert Path(machine.socket).is_socket()
    machine.serve()
    assert machine.client().write(keys) == 8


def test_sigterm_stores_the_pages_that_wait_and_the_next_server_has_them(machine):
    flags = ["--store", machine.disk(size="128MiB"), "--stop-timeout", "50s"]
    server = machine.serve(*flags, size="64MiB")
    keys = topic("prompt", 1000)
    assert machine.client(page_bytes="64KiB").write(keys) == 1000  # in one publication
    assert server.end(signal.SIGTERM) == 0, server.log()

    machine.serve(*flags, size="64MiB")
    client = machine.client(page_bytes="64KiB")
    assert (client.lookup(keys), client.fetch(keys)) == (0, 1000)


def framed(message):
    return struct.pack("<Q", len(message)) + message


def greeting(version):
    return framed(b"kvtier" + struct.pack("<H", version))


def answer_to(path, message):
    """All that the server sends to one who sends `message` and no more."""
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(PATIENCE)
        raw.connect(path)
        answer = b""
        with contextlib.suppress(ConnectionError):
            raw.sendall(message)
            raw.shutdown(socket.SHUT_WR)
            while more := raw.recv(1 << 16):
                answer += more
        return answer


def test_bad_messages_and_calls_harm_only_their_sender(machine):
    """Protocol, in C++, also sends the calls that HostCache itself refuses."""
    server = machine.serve(pages=16)
    keys, unwritten = topic("held", 8), topic("reserved", 8)
    good, bad = machine.peer(), machine.client()
    good.write(keys)
    pages, fresh = good.hold(keys), good.reserve(unwritten)

    chance = random.Random(0)
    for cut in (framed(bytes(100))[:50], b"\x01\x02\x03", struct.pack("<Q", 1 << 60)):
        assert answer_to(machine.socket, cut) == b""
        assert answer_to(machine.socket, greeting(1) + cut) == greeting(1)
    for size in range(1, 200, 7):
        assert answer_to(machine.socket, chance.randbytes(size)) == b""
        assert b"malformed" in answer_to(
            machine.socket, greeting(1) + framed(chance.randbytes(size))
        )
    for call, of_another in (
        (bad.release, keys),
        (bad.publish, unwritten),
        (bad.abandon, unwritten),
    ):
        with refused("held|reserved"):
            call(of_another)
    for size in (0, PAGE, 1 << 30):
        with pytest.raises(PermissionError):
            os.truncate(memory_of(server), size)

    assert (good.get("connected"), bad.room(), bad.lookup(unwritten)) == (True, 0, 0)
    good.check(keys, pages)
    good.fill(unwritten, fresh.pages)
    good.publish(unwritten)
    assert bad.read(unwritten) == 8


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("named", [False, True], ids=["no group", "group"])
def test_another_user_is_refused_unless_in_the_named_group(machine, named):
    user, group = 54321, 54322
    machine.folder.chmod(0o755)
    machine.serve(*(["--group", group] if named else []))
    keys = topic("prompt", 8)
    machine.client().write(keys)

    for groups in ([], [os.getegid()], [group]):
        other = machine.spawn()
        other.become(user, groups)
        if named and groups == [group]:
            other.connect(machine.socket)
            assert (other.read(keys), other.write(topic("own", 8))) == (8, 8)
        else:
            with pytest.raises(kvtier.Error, match=f"{machine.socket}: Permission denied"):
                other.connect(machine.socket)


@pytest.mark.parametrize("version", [0, 2])
def test_another_protocol_version_is_told_this_one_and_the_log_names_both(machine, version):
    """Protocol, in C++, has the client's error."""
    server = machine.serve()
    assert answer_to(machine.socket, greeting(version)) == greeting(1)
    eventually(lambda: re.search(f"version {version}.*version 1", server.log()))
    assert machine.client().write(topic("prompt", 8)) == 8


def test_more_memory_than_the_machine_has_is_refused_with_the_numbers(machine):
    server = machine.serve(size="1024TiB", ready=False)
    assert server.wait(PATIENCE) == 3
    numbers = r"needs 1048576.00 GiB, but the \w+ has [\d.]+ GiB available of [\d.]+ GiB"
    assert re.search(numbers, server.log())
    assert not Path(machine.socket).exists()


def test_all_the_memory_is_taken_at_the_start(machine):
    assert memory_of(machine.serve(size="33MiB")).stat().st_blocks * 512 >= 33 << 20


@pytest.fixture
def container(machine):
    """A folder, and a command prefix under which that folder stands in for the cgroup files."""
    folder = machine.folder / "cgroup"
    (folder / "memory").mkdir(parents=True)
    script = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
    prefix = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, folder]
    with contextlib.suppress(FileNotFoundError):
        if command("--version", prefix=prefix).returncode == 0:
            return folder, prefix
    pytest.skip("no mount namespace in which to stand in for a container")


def set_memory(folder, *, limit, used):
    """In the files of both versions of cgroups."""
    for name, number in (
        ("memory.max", limit),
        ("memory.current", used),
        ("memory/memory.limit_in_bytes", limit),
        ("memory/memory.usage_in_bytes", used),
    ):
        (folder / "next").write_text(f"{number}\n")
        (folder / "next").replace(folder / name)


def test_more_memory_than_the_container_has_is_refused_with_the_numbers(machine, container):
    folder, prefix = container
    set_memory(folder, limit=512 << 20, used=256 << 20)
    server = machine.serve(size="1GiB", prefix=prefix, ready=False)
    assert server.wait(PATIENCE) == 3
    assert "needs 1.00 GiB, but the container has 0.25 GiB available of 0.50 GiB" in server.log()


def test_a_server_and_its_clients_wait_for_memory_that_is_still_in_use(machine, container):
    folder, prefix = container
    set_memory(folder, limit=48 << 20, used=32 << 20)
    client = machine.spawn()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--metrics", f"127.0.0.1:{port}"]
    server = machine.serve(*flags, size="32MiB", prefix=prefix, ready=False)
    eventually(Path(machine.socket).exists)
    assert http_get(port, "/health")[0] == 503
    client.start("connect", machine.socket)
    assert stays(lambda: server.poll() is None and "ready" not in server.log())

    set_memory(folder, limit=48 << 20, used=0)
    server.await_ready()
    client.result()
    assert (client.write(topic("prompt", 8)), http_get(port, "/health")[0]) == (8, 200)


def test_a_thousand_killed_clients_and_fifty_killed_servers_leave_no_wrong_or_held_page(machine):
    seed, client_kills, server_kills = 1, 1000, 50
    words = [sys.executable, host_chaos.__file__, machine.folder, seed, client_kills, server_kills]
    with (machine.folder / "report").open("w+") as out:
        chaos = machine.enter_context(Process(words, stdout=out, stdin=subprocess.DEVNULL))
        assert chaos.wait(10 * PATIENCE) == 0
        out.seek(0)
        report = json.load(out)
    assert report["checked"] > client_kills and report["left"] > 0
    assert report["pages"] == report["free_or_evictable"] == report["room"] == 96
