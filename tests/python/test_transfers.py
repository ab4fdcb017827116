"""Pools and the transfer engine."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import kvtier
from kvtier import DevicePool, HostPool, KvGeometry, PlaneSpec, TransferEngine
from support import GEOMETRY, held_stream, make_rig, planes, refused, same_bits

LAYOUTS = ["page_major", "layer_first", "page_first", "page_first_direct"]
SHAPE = {"layers": 2, "kv_heads": 2, "head_dim": 16, "page_size": 4}


@pytest.mark.parametrize(
    ("geometry", "dtype", "shapes"),
    [
        (KvGeometry.mha(**SHAPE, value_head_dim=8), torch.bfloat16, [(4, 2, 16), (4, 2, 8)]),
        (KvGeometry.mha(**SHAPE, layout="head_major"), torch.bfloat16, [(2, 4, 16)] * 2),
        (KvGeometry.mha(**SHAPE, layout="blocked"), torch.bfloat16, [(2, 2, 4, 8), (2, 16, 4)]),
        (KvGeometry.mla(layers=2, dtype=torch.float8_e4m3fn), torch.float8_e4m3fn, [(16, 576)]),
        (
            KvGeometry.from_planes(
                [PlaneSpec(layer=0, page_bytes=8), PlaneSpec(layer=1, page_bytes=24)],
                dtype="float16",
                page_size=4,
            ),
            torch.uint8,
            [(24,)],
        ),
    ],
)
def test_pools_lend_each_layer_in_its_shape(device, geometry, dtype, shapes):
    device_pool = DevicePool(geometry, device=device, pages=3)
    assert device_pool.geometry == geometry
    for pool, place in ((device_pool, device), (HostPool(device_pool, ratio=1), "cpu")):
        described = [(plane.shape, plane.dtype, str(plane.device)) for plane in pool.layer(1)]
        assert described == [((3, *shape), dtype, place) for shape in shapes]


def test_side_planes_are_lent_as_bytes(device):
    geometry = GEOMETRY.with_side_planes([PlaneSpec(layer=0, page_bytes=16, token_rows=True)])
    assert geometry.planes[2] == PlaneSpec(layer=0, page_bytes=16, token_rows=True, role="other")
    assert DevicePool(geometry, device=device, pages=3).layer(0)[2].shape == (3, 4, 4)


def test_a_lent_tensor_is_no_copy_and_outlives_its_pool(device):
    with DevicePool(GEOMETRY, device=device, pages=1 << 16) as pool:
        pool.layer(1)[0][5] = 7
        keys = pool.layer(1)[0]
    with pytest.raises(kvtier.FailedPreconditionError, match="closed"):
        pool.allocate(1)
    del pool
    assert keys.sum().item() == 7 * 4 * 2 * 8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pages_come_back_from_the_host_layer_by_layer(device, layout):
    device_pool, host_pool, engine = make_rig(device, layout=layout)
    before = [plane.clone() for plane in planes(device_pool)]
    engine.backup([5, 1], torch.tensor([0, 3])).wait()
    loaded = engine.load([3, 0], torch.tensor([6, 7], dtype=torch.int32, device=device))
    for layer in range(2):
        loaded.wait_layer(layer)
        for plane, old in zip(device_pool.layer(layer), before[2 * layer :], strict=False):
            assert same_bits(plane[6:], old[[1, 5]])
    loaded.synchronize()
    assert loaded.done()
    assert same_bits(host_pool.layer(1)[1][3], before[3][1])
    assert host_pool.layout == layout
    assert engine.stats().load.bytes == 2 * GEOMETRY.page_bytes


def test_slots_move_between_borrowed_buffers_one_layer_a_call(device):
    """SGLang's tensors: [slots, heads, size] on the device, [2, slots, layers, ...] on the host."""
    tensors = [torch.zeros(33, 2, 8, dtype=torch.float16, device=device) for _ in range(4)]
    buffer = torch.randn(2, 64, 2, 2, 8).half()
    device_pool = DevicePool.borrow(GEOMETRY, tensors)
    host_pool = HostPool.borrow_buffer(device_pool, buffer, layout="page_first")
    assert (device_pool.pages, host_pool.pages, device_pool.device) == (8, 16, device)
    with TransferEngine(device_pool, host_pool) as engine:
        engine.load([63, 2], [9, 30], unit="slots", layers=range(1, 2)).synchronize()
    assert not tensors[0].any()
    assert same_bits(tensors[2][[9, 30]], buffer[0, [63, 2], 1])
    assert same_bits(tensors[3][[9, 30]], buffer[1, [63, 2], 1])


@pytest.mark.parametrize("layout", ["token_major", "head_major"])
def test_borrowed_pages_keep_the_engines_strides(device, layout):
    """vLLM's tensors: K and V interleaved by page, and [tokens, heads] whatever their order."""
    geometry = KvGeometry.mha(**SHAPE, dtype="float32", layout=layout)
    page = (4, 2, 16) if layout == "token_major" else (2, 4, 16)
    on_device = torch.randn(2, 8, 2, *page, device=device)
    on_host = torch.zeros(2, 3, 2, *page)
    if layout == "head_major":
        on_device, on_host = on_device.transpose(3, 4), on_host.transpose(3, 4)
    device_pool = DevicePool.borrow(geometry, [p for layer in on_device for p in layer.unbind(1)])
    host_pool = HostPool.borrow(device_pool, [p for layer in on_host for p in layer.unbind(1)])
    TransferEngine(device_pool, host_pool).backup([7, 2], [0, 2]).synchronize()
    assert same_bits(on_host[:, [0, 2]], on_device[:, [7, 2]])
    assert not on_host[:, 1].any()


def test_borrowed_memory_lives_exactly_as_long_as_it_is_used(device):
    tensor = torch.ones(4, 8, 4, 2, 8, dtype=torch.float16, device=device)
    storage = StorageWeakRef(tensor.untyped_storage())
    tensors = list(tensor)
    device_pool = DevicePool.borrow(GEOMETRY, tensors)
    host_pool = HostPool(device_pool, pages=1)
    engine = TransferEngine(device_pool, host_pool)
    for plane in tensors:
        plane.set_()
    del tensor, tensors, plane, device_pool
    assert not storage.expired()
    engine.backup([3], [0]).synchronize()
    assert host_pool.layer(1)[1].all()
    del engine, host_pool
    assert storage.expired()


def test_index_tensors_live_until_their_transfer_ends(gpu):
    device_pool, host_pool, engine = make_rig(gpu)
    pages = torch.tensor([6, 2], device=gpu)
    storage = StorageWeakRef(pages.untyped_storage())
    engine.backup(pages, [0, 1], stream=held_stream(gpu, 500))
    del pages
    assert not storage.expired()
    engine.close()
    assert storage.expired()
    assert same_bits(host_pool.layer(0)[0][:2], device_pool.layer(0)[0][[6, 2]])


@pytest.mark.parametrize("as_handle", [False, True])
def test_a_transfer_runs_behind_a_torch_stream(gpu, as_handle):
    device_pool, host_pool, engine = make_rig(gpu)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        device_pool.layer(0)[0].fill_(3)
    engine.backup([0], [0], stream=stream.cuda_stream if as_handle else stream).synchronize()
    assert (host_pool.layer(0)[0][0] == 3).all()


def test_the_next_owner_of_a_page_waits_for_its_backup(device):
    device_pool, host_pool, engine = make_rig(device)
    keys = device_pool.layer(0)[0]
    before = keys.clone()
    pages = device_pool.allocate(8)
    with pytest.raises(kvtier.ResourceExhaustedError):
        device_pool.allocate(1)
    saved = engine.backup(pages, pages, stream=held_stream(device, 200))
    device_pool.free(pages, last_use=saved)
    assert sorted(device_pool.allocate(8)) == sorted(pages)
    keys.zero_()
    saved.synchronize()
    assert same_bits(host_pool.layer(0)[0], before)


@pytest.mark.parametrize(
    ("naming", "spoil"),
    [
        (r"tensors\[2\].*float16", lambda tensor: tensor.bfloat16()),
        (r"tensors\[2\].*128 bytes a page", lambda tensor: tensor[..., :4]),
        (r"tensors\[2\].*contiguous rows", lambda tensor: tensor.transpose(2, 3)),
        (r"tensors\[2\].*8 pages", lambda tensor: tensor[:4]),
        (r"tensors\[2\].*must be a tensor", lambda _: None),
    ],
)
def test_a_tensor_that_cannot_be_borrowed_is_named(device, naming, spoil):
    tensors = list(torch.zeros(4, 8, 4, 2, 8, dtype=torch.float16, device=device))
    tensors[2] = spoil(tensors[2])
    with refused(naming):
        DevicePool.borrow(GEOMETRY, tensors)


@pytest.mark.parametrize(
    ("naming", "call"),
    [
        (r"device\[1\] is 8", lambda pool, engine: engine.backup([0, 8], [0, 1])),
        ("host is a tensor", lambda pool, engine: engine.backup([0], torch.zeros(1))),
        ("host is of type int", lambda pool, engine: engine.backup([0], 0)),
        ("unit", lambda pool, engine: engine.load([0], [0], unit="tokens")),
        ("layers", lambda pool, engine: engine.load([0], [0], layers=range(0, 2, 2))),
        ("stream", lambda pool, engine: engine.load([0], [0], stream="main")),
        ("timeout", lambda pool, engine: engine.load([0], [0]).synchronize(-1)),
        (r"pages\[0\].*32 bits", lambda pool, engine: pool.free([1 << 32])),
        ("layer is 2", lambda pool, engine: pool.layer(2)),
        ("layout", lambda pool, engine: HostPool(pool, pages=1, layout="rows")),
        ("dtype", lambda pool, engine: KvGeometry.mla(layers=1, dtype=torch.int8)),
        ("device", lambda pool, engine: DevicePool(GEOMETRY, device="tpu", pages=1)),
    ],
)
def test_a_bad_argument_is_named(device, naming, call):
    device_pool, _, engine = make_rig(device)
    with refused(naming):
        call(device_pool, engine)
