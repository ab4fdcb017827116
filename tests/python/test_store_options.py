"""The stores' options, as keywords and in URLs."""

import socket

import pytest

import kvtier
from support import refused


@pytest.mark.parametrize("by_url", [False, True])
def test_a_disk_store_opens_read_only_beside_its_writer(tmp_path, by_url):
    writer = kvtier.open_disk_store(tmp_path, bytes="1M")
    writer.put(["key"], [b"page"])
    if by_url:
        reader = kvtier.open_store(f"file://{tmp_path}?read_only=true")
    else:
        reader = kvtier.open_disk_store(tmp_path, read_only=True)
    page = bytearray(4)
    assert reader.get(["key"], [page]) == [True]
    assert page == b"page"
    with pytest.raises(kvtier.FailedPreconditionError, match="is read-only"):
        reader.put(["other"], [b"page"])


def test_a_writer_needs_a_size(tmp_path):
    with pytest.raises(TypeError, match="bytes is None"):
        kvtier.open_disk_store(tmp_path)


@pytest.fixture
def address():
    """One that is ours, and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("option", ["ca_file", "cert_file", "key_file", "server_name"])
def test_an_option_of_tls_is_refused_without_tls(address, option):
    with refused(f"{option} needs TLS"):
        kvtier.open_store(f"redis://{address}?{option}=x")


def test_a_password_is_looked_for_in_the_environment_or_a_file(address, tmp_path, monkeypatch):
    url = f"redis://{address}?password_env=KVTIER_TEST_PASSWORD"
    with refused("password_env names is not set"):
        kvtier.open_store(url)
    monkeypatch.setenv("KVTIER_TEST_PASSWORD", "secret")
    kvtier.open_store(url).close()
    with refused("cannot read the password_file"):
        kvtier.open_store(f"redis://{address}?password_file={tmp_path}/absent")
