"""The packed host layout as Python sees it."""

import pytest
import torch

import kvtier
from kvtier import DevicePool, HostCache, HostPool, KvGeometry, PlaneSpec, TransferEngine
from support import GEOMETRY, IDENTITY, PROMPT, same_bits

# As an engine adapter describes its tensors: raw bytes, of which the first plane is bf16.
RAW = KvGeometry.from_planes(
    [PlaneSpec(layer=0, page_bytes=8192, role="key"), PlaneSpec(layer=0, page_bytes=64)],
    dtype="bfloat16",
    page_size=1,
)
PACKED_BYTES = 8 * (784 + 256) + 8 + 64


@pytest.mark.parametrize("kind", ["own", "buffer", "server"])
def test_an_engines_raw_tensors_come_back_from_each_kind_of_pool(device, machine, kind):
    assert kvtier.packed_page_bytes(RAW) == PACKED_BYTES
    tensors = [torch.randn(4, 4096).bfloat16(), torch.randn(4, 16)]
    tensors = [tensor.view(torch.uint8).to(device) for tensor in tensors]
    pool = DevicePool.borrow(RAW, tensors)
    pages = [1, 0]
    if kind == "own":
        host = HostPool(pool, pages=2, layout="packed")
    elif kind == "buffer":
        buffer = torch.empty(2 * PACKED_BYTES, dtype=torch.uint8)
        host = HostPool.borrow_buffer(pool, buffer, layout="packed")
    else:
        machine.serve(pages=16)
        cache = HostCache.connect(machine.socket, page_bytes=2 * PACKED_BYTES, timeout=60)
        host = cache.host_pool(pool, offset=PACKED_BYTES, layout="packed")
        pages = cache.reserve([b"a" * 32, b"b" * 32]).pages
    assert host.layout == "packed"
    engine = TransferEngine(pool, host)
    engine.backup([0, 1], pages).synchronize()
    engine.load(pages, [2, 3]).synchronize()
    assert all(same_bits(tensor[:2], tensor[2:]) for tensor in tensors)
    with pytest.raises(kvtier.Error, match="packed"):
        host.layer(0)


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(kvtier.InvalidArgumentError, match="bf16"):
        kvtier.packed_page_bytes(GEOMETRY)


def test_packed_pages_have_keys_of_their_own():
    plain = kvtier.PageHasher(IDENTITY, RAW)
    hashers = [plain, plain.with_packed_pages(), plain.with_packed_pages(group=1)]
    assert len({hasher.keys(PROMPT)[0] for hasher in hashers}) == 3
