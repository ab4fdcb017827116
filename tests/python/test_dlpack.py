"""Tensors of producers other than PyTorch, as DLPack's header and Python protocol allow them."""

import contextlib
import ctypes

import numpy
import pytest
import torch

import kvtier
from kvtier import cache_ops
from support import GEOMETRY, make_rig, refused, same_bits

CPU, CUDA, CUDA_HOST, ROCM, CUDA_MANAGED = 1, 2, 3, 10, 13
READ_ONLY, IS_COPIED = 1, 2
Dimensions = ctypes.POINTER(ctypes.c_int64)


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", Dimensions),
        ("strides", Dimensions),
        ("byte_offset", ctypes.c_uint64),
    )


capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer:
    """Shares a CPU tensor's memory, with the given fields of its description changed."""

    def __init__(self, tensor, **fields):
        self.array, self.fields, self.streams = tensor.numpy(), fields, []

    def __dlpack_device__(self):
        return self.fields.get("device_type", CPU), 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version, copy=copy)
        address = capsule_pointer(capsule, b"dltensor_versioned")
        description = DLManagedTensorVersioned.from_address(address)
        for name, value in self.fields.items():
            setattr(description, name, value)
        return capsule


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def copy_block(cache):
    cache_ops.copy_blocks([cache], [], [0], [1])


@pytest.mark.parametrize(
    "share",
    [
        OldProducer,
        lambda tensor: Producer(tensor, data=tensor.data_ptr() - 24, byte_offset=24),
        lambda tensor: Producer(tensor, strides=None),
        lambda tensor: Producer(tensor, strides=(ctypes.c_int64 * 4)(8, -(1 << 60), 4, 1)),
        lambda tensor: Producer(tensor, device_type=CUDA_HOST),
        lambda tensor: Producer(tensor, minor=99),
    ],
)
def test_every_description_of_the_same_memory_gives_the_same_bytes(share):
    rows, caches = torch.randn(1, 2, 4), torch.zeros(2, 3, 1, 2, 4)
    cache_ops.reshape_and_cache_flash(rows, -rows, *map(share, caches), torch.tensor([1]))
    assert same_bits(caches[:, 1, 0], torch.cat([rows, -rows]))
    assert not caches[:, [0, 2]].any()


@pytest.mark.parametrize(
    ("fields", "naming"),
    [
        ({"flags": READ_ONLY}, "must be writable"),
        ({"flags": IS_COPIED}, "must be writable"),
        ({"major": 2}, "DLPack version 2"),
        ({"device_type": ROCM}, "DLPack type 10"),
        ({"lanes": 2}, "packed"),
        ({"code": 17, "bits": 4}, "packed"),
    ],
)
def test_a_description_that_cannot_be_used_is_named(fields, naming):
    cache = torch.eye(2)
    with refused(rf"key_caches\[0\].*{naming}"):
        copy_block(Producer(cache, **fields))
    assert same_bits(cache, torch.eye(2))


@pytest.mark.parametrize("code", range(7, 15))
def test_only_the_two_fp8_formats_of_cuda_are_taken_as_such(code):
    formats = {10: ("fp8_e4m3", torch.float8_e4m3fn), 12: ("fp8_e5m2", torch.float8_e5m2)}
    rows = torch.randn(1, 1, 4)
    for format_code, (name, dtype) in formats.items():
        caches = torch.zeros(2, 1, 1, 1, 4, dtype=torch.uint8)
        shared = [Producer(cache, code=code) for cache in caches]
        with contextlib.nullcontext() if code == format_code else refused("key_cache"):
            cache_ops.reshape_and_cache_flash(rows, rows, *shared, torch.tensor([0]), name)
            assert same_bits(caches[0, 0].view(dtype), rows.to(dtype))


def read_only(tensor):
    array = tensor.numpy()
    array.flags.writeable = False
    return array


def test_a_read_only_array_is_read_but_never_written(tmp_path):
    device_pool, host_pool, _ = make_rig("cpu")
    cache = kvtier.KvCache(device_pool, host_pool)
    sequence = cache.begin(cache.match(read_only(torch.arange(5))[::-1]))
    assert sequence.known_tokens == 5
    rows, caches = torch.randn(1, 1, 4), torch.zeros(2, 1, 1, 1, 4)
    cache_ops.reshape_and_cache_flash(read_only(rows), rows, *caches, torch.tensor([0]))
    assert same_bits(caches[0, 0], rows)

    slots = torch.zeros(5, dtype=torch.int32)
    pages = read_only(torch.zeros(4, 1, 4, 2, 8, dtype=torch.float16))
    store = kvtier.open_disk_store(tmp_path, bytes=8 << 20)
    for naming, call in {
        "slots": lambda: cache.prepare([(sequence, 5)]).fill_slots(read_only(slots)),
        "tensors": lambda: kvtier.DevicePool.borrow(GEOMETRY, pages),
        "buffer": lambda: kvtier.HostPool.borrow_buffer(device_pool, pages, layout="page_major"),
        "pages": lambda: store.get(["key"], [Producer(slots, flags=READ_ONLY)]),
        "value_cache": lambda: cache_ops.reshape_and_cache_flash(
            rows, rows, caches[0], read_only(caches[1]), numpy.array([0])
        ),
    }.items():
        with refused(f"^{naming}.*must be writable"):
            call()


@pytest.mark.parametrize(
    ("device_type", "stream"), [(CPU, None), (CUDA_HOST, None), (CUDA, 1), (CUDA_MANAGED, 1)]
)
def test_a_producer_is_told_the_default_stream_as_the_protocol_names_it(device_type, stream):
    tokens = Producer(torch.arange(4), device_type=device_type)
    hasher = kvtier.PageHasher(kvtier.ModelIdentity(), GEOMETRY)
    with refused("tokens .* on cuda:0") if stream else contextlib.nullcontext():
        assert hasher.keys(tokens) == hasher.keys(range(4))
    assert tokens.streams == [stream]


def test_a_producer_is_told_the_stream_that_will_read_its_tensor(gpu):
    class Pages:
        def __dlpack_device__(self):
            return CUDA, 0

        def __dlpack__(self, *, stream=None, **options):
            told.append(stream)
            return pages.__dlpack__(stream=stream, **options)

    told, pages = [], torch.tensor([3], device=gpu)
    _, _, engine = make_rig(gpu)
    stream = torch.cuda.Stream()
    engine.backup(Pages(), [0], stream=stream).synchronize()
    assert told[-1] == stream.cuda_stream
    with torch.cuda.stream(stream):
        cache_ops.copy_blocks([torch.zeros(4, 8, device=gpu)], [], Pages(), Pages())
    assert told[-2:] == [stream.cuda_stream] * 2
    stream.synchronize()
