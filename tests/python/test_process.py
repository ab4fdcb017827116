"""Signals, fork and the interpreter's exit."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from support import held_stream, make_rig, planes, run_python, same_bits

RIG = """
import os, sys, threading, time, kvtier
from kvtier._core import Stream
pool = kvtier.DevicePool(kvtier.KvGeometry.mla(layers=1), device=sys.argv[1], pages=4)
engine = kvtier.TransferEngine(pool, kvtier.HostPool(pool, pages=4))
stream = Stream(sys.argv[1])
"""


@contextlib.contextmanager
def interrupted():
    """The body must block until Ctrl-C, which another thread sends."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_waiting_and_closing_let_other_threads_run_and_answer_ctrl_c(device):
    device_pool, host_pool, engine = make_rig(device)
    transfer = engine.backup([0], [0], stream=held_stream(device, 2000))
    with pytest.raises(TimeoutError):
        transfer.synchronize(timeout=0.01)
    with ThreadPoolExecutor(1) as thread, pytest.raises(TimeoutError):
        thread.submit(transfer.synchronize, 0.01).result()
    with interrupted():
        transfer.synchronize()
    with interrupted():
        engine.close()
    assert not transfer.done()
    transfer.synchronize()
    assert same_bits(planes(host_pool)[3][0], planes(device_pool)[3][0])


@pytest.fixture
def server(tmp_path):
    """A Redis server's process, and its URL."""
    if shutil.which("redis-server") is None:
        pytest.skip("no redis-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            assert any(b"Ready to accept" in line for line in process.stdout)
            yield process, f"redis://127.0.0.1:{port}?timeout=60s"
        finally:
            process.kill()


def test_a_store_call_answers_ctrl_c_and_then_leaves_its_pages_alone(server):
    process, url = server
    with kvtier.open_store(url) as store:
        store.put(["old"], [b"old page"])
        process.send_signal(signal.SIGSTOP)
        written = bytearray(b"n" * (16 << 20))  # more than the socket takes
        read = bytearray(8)
        for call in (
            lambda: store.get(["old"], [read], timeout=60),
            lambda: store.put(["new"], [written], timeout=60),
            lambda: store.contains(["old"], timeout=60),
            lambda: kvtier.open_store(url),
        ):
            with interrupted():
                call()
        written[-3:] = b"bad"
        process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + 60
        while store.get(["new"], [written]) != [True]:
            assert time.monotonic() < deadline
        assert (written[-3:], read) == (b"nnn", bytes(8))


def test_a_store_serves_other_threads_than_the_main_one(tmp_path):
    pages = [bytearray(4), bytearray(4)]
    with kvtier.open_disk_store(tmp_path, bytes=8 << 20) as store, ThreadPoolExecutor(1) as thread:
        thread.submit(store.put, ["a"], [b"page"]).result()
        assert thread.submit(store.get, ["b", "a"], pages).result() == [False, True]
    assert pages[1] == b"page"


def test_an_exit_that_is_asked_for_during_logging_is_not_lost(tmp_path, monkeypatch):
    def log(*_):
        raise SystemExit  # as a handler of SIGTERM does

    with kvtier.open_disk_store(tmp_path, bytes=8 << 20) as store:
        store.put(["key"], [b"to be damaged"])
    for segment in tmp_path.glob("segment-*"):
        segment.write_bytes(segment.read_bytes().replace(b"damaged", b"DAMAGED"))
    monkeypatch.setattr(logging.getLogger("kvtier"), "handle", log)
    with pytest.raises(SystemExit), kvtier.open_disk_store(tmp_path, bytes=8 << 20) as store:
        store.get(["key"], [bytearray(13)])
        time.sleep(0.01)


def test_it_works_without_torch_and_exits_with_work_in_flight(device):
    program = """
stream._sleep(100)
engine.backup([0], [1], stream=stream)
print("torch" in sys.modules)
"""
    assert run_python("-c", RIG + program, device) == "False\n"


@pytest.mark.parametrize("call", ["engine.backup([0], [1]).synchronize()", "engine.stats()"])
def test_it_exits_while_a_daemon_thread_is_inside_it(device, call):
    program = f"""
def work():
    while True:
        {call}
class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)
sys.slow_to_go = SlowToGo()
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
print("exiting")
"""
    assert run_python("-c", RIG + program, device) == "exiting\n"


def test_a_forked_process_is_refused_and_exits_without_harm(device, tmp_path):
    program = """
import signal
store = kvtier.open_disk_store(sys.argv[2], bytes=8 << 20)
store.put(["key"], [b"page"])
stream._sleep(200)
transfer = engine.backup([0], [1], stream=stream)
if os.fork() == 0:
    signal.alarm(30)
    for call in (transfer.synchronize, lambda: store.erase(["key"]), Stream):
        try:
            call()
        except kvtier.FailedPreconditionError as error:
            print("fork" in str(error))
    engine.close()
    print(kvtier.PageIndex(1).reserve([bytes(32)]).pages)
    sys.exit()
print(os.wait()[1], transfer.synchronize(), store.contains(["key"]))
"""
    output = run_python("-c", RIG + program, device, tmp_path)
    assert output.splitlines() == ["True", "True", "True", "[0]", "0 None [True]"]
