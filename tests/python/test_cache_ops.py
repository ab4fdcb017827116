"""cache_ops against plain PyTorch indexing."""

import numpy
import pytest
import torch

import kvtier
from kvtier import cache_ops
from support import refused, same_bits

BLOCKS, BLOCK_SIZE, HEADS, SIZE, TOKENS = 6, 8, 3, 32, 11
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
FLOAT8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def flash_arguments(device, dtype=torch.float16):
    """K and V are slices of a fused projection, and the caches are halves of one tensor."""
    _, key, value = torch.randn(TOKENS, 3, HEADS, SIZE, device=device).to(dtype).unbind(1)
    caches = torch.randn(BLOCKS, 2, BLOCK_SIZE, HEADS, SIZE, device=device).to(dtype)
    slots = torch.randperm(BLOCKS * BLOCK_SIZE, device=device)[:TOKENS]
    slots[3] = -1
    return {
        "key": key,
        "value": value,
        "key_cache": caches[:, 0],
        "value_cache": caches[:, 1],
        "slot_mapping": slots,
    }


def written(cache, rows, slots):
    """A copy of `cache`, [blocks, block_size, ...], after the write."""
    cache = cache.cpu().clone()
    for row, slot in zip(rows.cpu(), slots.tolist(), strict=False):
        if slot >= 0:
            cache[slot // BLOCK_SIZE, slot % BLOCK_SIZE] = row
    return cache


def check_flash(arguments, call=cache_ops.reshape_and_cache_flash):
    expected = {
        name: written(arguments[f"{name}_cache"], arguments[name], arguments["slot_mapping"])
        for name in ("key", "value")
    }
    call(**arguments)
    for name, cache in expected.items():
        assert same_bits(arguments[f"{name}_cache"], cache)


@pytest.mark.parametrize("dtype", DTYPES)
def test_flash_layout_is_written_through_strides(device, dtype):
    check_flash(flash_arguments(device, dtype))


def test_head_major_caches_and_strided_int32_slots_work(device):
    arguments = flash_arguments(device)
    for name in ("key_cache", "value_cache"):
        arguments[name] = arguments[name].transpose(1, 2).contiguous().transpose(1, 2)
    arguments["slot_mapping"] = arguments["slot_mapping"].int()[::2]
    check_flash(arguments)


def test_inference_mode_and_tensors_that_require_grad_work(device):
    with torch.inference_mode():
        check_flash(flash_arguments(device))
    arguments = flash_arguments(device)
    arguments["key"] = torch.nn.Parameter(arguments["key"])
    check_flash(arguments)


class WithoutExchangeApi(torch.Tensor):
    """As the tensors of PyTorch before 2.10."""

    __dlpack_c_exchange_api__ = None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
def test_tensors_without_the_c_exchange_api_work(device, dtype):
    def call(**arguments):
        older = {name: tensor.as_subclass(WithoutExchangeApi) for name, tensor in arguments.items()}
        cache_ops.reshape_and_cache_flash(**older)

    check_flash(flash_arguments(device, dtype), call)


def test_numpy_arrays_work():
    def call(**arguments):
        cache_ops.reshape_and_cache_flash(*(tensor.numpy() for tensor in arguments.values()))

    check_flash(flash_arguments("cpu"), call)


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocked_layout_is_written(device, dtype):
    def call(key, value, key_cache, value_cache, slot_mapping):
        grouped = key_cache.unflatten(3, (-1, 16 // key.element_size()))
        keys = grouped.permute(0, 2, 3, 1, 4).contiguous()
        values = value_cache.permute(0, 2, 3, 1).contiguous()
        cache_ops.reshape_and_cache(key, value, keys, values, slot_mapping, "auto", 1.0, 1.0)
        grouped.copy_(keys.permute(0, 3, 1, 2, 4))
        value_cache.copy_(values.permute(0, 3, 1, 2))

    check_flash(flash_arguments(device, dtype), call)


@pytest.mark.parametrize("name", FLOAT8)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_fp8_caches_store_the_scaled_rows(device, name, as_bytes):
    key, value, _, _, slots = flash_arguments(device).values()
    caches = torch.zeros(2, BLOCKS, BLOCK_SIZE, HEADS, SIZE, dtype=torch.uint8, device=device)
    by_head = torch.tensor([0.3, 1.5, 2.0], device=device)
    scaled = (key.cpu().float() / 0.25, value.cpu().float() / by_head.cpu()[:, None])
    expected = [
        written(caches[0], rows.to(FLOAT8[name]).view(torch.uint8), slots) for rows in scaled
    ]
    given = caches if as_bytes else caches.view(FLOAT8[name])
    cache_ops.reshape_and_cache_flash(key, value, *given, slots, name, 0.25, by_head)
    assert same_bits(caches, torch.stack(expected))


def test_mla_rows_are_joined(device):
    latent, rope = torch.randn(TOKENS, 40, device=device).split([32, 8], dim=1)
    cache = torch.randn(BLOCKS, BLOCK_SIZE, 40, device=device)
    slots = flash_arguments(device)["slot_mapping"]
    expected = written(cache, torch.cat([latent, rope], dim=1), slots)
    cache_ops.concat_and_cache_mla(latent, rope, cache, slots, "auto", torch.ones(1))
    assert same_bits(cache, expected)
    with refused("kv_c.*k_pe.*kv_cache"):
        cache_ops.concat_and_cache_mla(latent, rope[:, :4], cache, slots)


def test_no_tokens_is_no_error(device):
    arguments = flash_arguments(device)
    for name in ("key", "value", "slot_mapping"):
        arguments[name] = arguments[name][:0].clone()
    check_flash(arguments)


def test_a_slot_past_the_end_is_reported(device):
    arguments = flash_arguments(device)
    arguments["slot_mapping"][2] = BLOCKS * BLOCK_SIZE
    with pytest.raises(kvtier.OutOfRangeError, match=r"slot_mapping\[2\] was 48"):
        cache_ops.reshape_and_cache_flash(**arguments)
        torch.cuda.synchronize()  # the CPU has raised by now
        cache_ops.check_indices(device)
    cache_ops.check_indices(device)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("key", lambda tensor: tensor.double()),
        ("key", lambda tensor: tensor.flatten(1)),
        ("key", lambda tensor: tensor.tolist()),
        ("key", lambda tensor: tensor.to("meta")),
        ("value", lambda tensor: tensor.float()),
        ("value", lambda tensor: tensor[:, :2]),
        ("value", lambda tensor: tensor[:5]),
        ("key_cache", lambda tensor: tensor.bfloat16()),
        ("key_cache", lambda tensor: tensor[:1].expand_as(tensor)),
        ("value_cache", lambda tensor: tensor[0]),
        ("value_cache", lambda tensor: tensor[:3]),
        ("slot_mapping", lambda tensor: tensor.float()),
        ("slot_mapping", lambda tensor: tensor.repeat(2)),
        ("kv_cache_dtype", lambda _: "fp4"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(device, name, spoil):
    arguments = flash_arguments(device)
    before = arguments["key_cache"].clone()
    with refused(rf"\b{name}\b"):
        cache_ops.reshape_and_cache_flash(**{**arguments, name: spoil(arguments.get(name))})
    assert same_bits(arguments["key_cache"], before)


@pytest.mark.parametrize("name", ["key", "value", "value_cache", "slot_mapping"])
def test_an_argument_on_another_device_is_named(gpu, name):
    arguments = flash_arguments(gpu)
    with refused(f"^{name} is .* on cpu; it must be on cuda:0"):
        cache_ops.reshape_and_cache_flash(**{**arguments, name: arguments[name].cpu()})


SOURCES, DESTINATIONS = [0, 0, 4], [2, 5, 1]
PAIRS = torch.tensor([SOURCES, DESTINATIONS]).T


@pytest.mark.parametrize(
    "copy",
    [
        lambda k, v, _: cache_ops.copy_blocks(k, v, SOURCES, DESTINATIONS),
        lambda k, v, _: cache_ops.copy_blocks(k, v, numpy.array(SOURCES), tuple(DESTINATIONS)),
        lambda k, v, device: cache_ops.copy_blocks(k, v, *PAIRS.contiguous().to(device).T),
        lambda k, v, device: cache_ops.copy_blocks(k, v, PAIRS.to(device)),
        lambda k, v, _: cache_ops.copy_blocks(k, v, block_mapping=PAIRS.int()),
    ],
)
def test_blocks_are_copied_in_every_layout(device, copy):
    whole = torch.randn(3, BLOCKS, 2, HEADS, 4, BLOCK_SIZE, 8, device=device).half()
    large = torch.randint(256, (BLOCKS, 64, 8, 256), dtype=torch.uint8, device=device)
    expected = whole.clone(), large.clone()
    expected[0][:2, DESTINATIONS, 0] = whole[:2, SOURCES, 0]
    expected[0][2, DESTINATIONS, :, :2] = whole[2, SOURCES, :, :2]
    expected[1][DESTINATIONS] = large[SOURCES]
    copy([whole[0, :, 0], whole[1, :, 0].transpose(1, 3)], [whole[2, :, :, :2], large], device)
    assert same_bits(whole, expected[0])
    assert same_bits(large, expected[1])


def test_listed_pairs_are_copied_in_turn(device):
    cache = torch.arange(4.0, device=device)[:, None].repeat(1, 8)
    cache_ops.copy_blocks([cache], [], [0, 1], [1, 2])
    cache_ops.copy_blocks([cache], [], [], [])
    assert cache[:, 7].tolist() == [0, 0, 0, 3]


@pytest.mark.parametrize(
    ("naming", "pairs"),
    [
        ("dst at 1 is 4", ([0, 1], [2, 4])),
        (r"src\[0\]", ([0.5], [1])),
        ("src has 2", ([0, 1], [2])),
        ("block_mapping", (torch.zeros(2, 3, dtype=torch.long),)),
        ("block_mapping's pair 0 is 9", (torch.tensor([[0, 9]]),)),
        ("src and dst", ()),
    ],
)
def test_bad_pairs_are_named_and_copy_nothing(device, naming, pairs):
    cache = torch.randn(4, 8, device=device)
    before = cache.clone()
    with refused(naming):
        cache_ops.copy_blocks([cache], [], *pairs)
    assert same_bits(cache, before)


def test_work_is_queued_on_the_current_stream(gpu):
    def call(key, **arguments):
        late_key = torch.zeros_like(key)
        cache_ops.check_indices(gpu)  # opens the device, which may wait for it
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            late_key.copy_(key)
            cache_ops.reshape_and_cache_flash(late_key, **arguments)
        torch.cuda.synchronize()

    check_flash(flash_arguments(gpu), call)


def test_a_graph_replays_with_new_rows_and_slots(gpu):
    arguments = flash_arguments(gpu)
    copied = torch.zeros(2, 8, device=gpu)
    pair = torch.tensor([[0, 1]], device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache_ops.reshape_and_cache_flash(**arguments)
        cache_ops.copy_blocks([copied], [], pair)
    for replay in (1, 2):
        for name, fresh in flash_arguments(gpu).items():
            arguments[name].copy_(fresh)
        copied[0] = replay
        check_flash(arguments, lambda **_: graph.replay())
        assert copied[1].tolist() == [replay] * 8


def test_interleaved_v_is_taken_as_false_and_refused_as_true(device):
    rows = torch.ones(1, 1, 8, dtype=torch.float16, device=device)
    keys, values = rows.new_zeros(1, 1, 1, 8, 8), rows.new_zeros(1, 1, 8, 8)
    arguments = (rows, rows, keys, values, torch.tensor([3], device=device), "auto", 1.0, 1.0)
    with refused("interleaved_v"):
        cache_ops.reshape_and_cache(*arguments, interleaved_v=True)
    assert not keys.any() and not values.any()
    cache_ops.reshape_and_cache(*arguments, False)
    assert values[0, 0].sum(0).tolist() == [0, 0, 0, 8, 0, 0, 0, 0]


@pytest.mark.parametrize(("skip_scale", "stored"), [(False, 1.5), (True, 3.0)])
def test_skip_scale_stands_for_a_scale_of_one(device, skip_scale, stored):
    rows, scale = torch.full((1, 16), 3.0, device=device), torch.tensor(2.0, device=device)
    cache = torch.zeros(1, 1, 32, dtype=torch.uint8, device=device)
    slots = torch.tensor([0], device=device)
    cache_ops.concat_and_cache_mla(rows, rows, cache, slots, "fp8", scale, skip_scale)
    assert cache.cpu().view(torch.float8_e4m3fn).float().flatten().tolist() == [stored] * 32
