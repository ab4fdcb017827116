"""The gathers, convert_fp8 and swap_blocks against plain PyTorch, and vLLM's variants."""

import itertools

import numpy as np
import pytest
import torch

import kvtier
from kvtier import cache_ops
from support import refused, same_bits

BLOCKS, BLOCK_SIZE, SIZE, COLUMNS = 12, 4, 80, 90
LENGTHS, STARTS = [5, 0, 300, 1, 0], [3, 0, 9, 8, 2]
FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def noise(shape, dtype, device):
    return (40 * torch.randn(shape)).to(dtype).to(device)


def sequences(device, dtype, stored=None, entry=(SIZE,)):
    """The cache, the rows and the table all have gaps, and the rows have some to spare."""
    table = torch.randint(BLOCKS, (len(LENGTHS), COLUMNS + 3), dtype=torch.int32, device=device)
    return {
        "src_cache": noise((BLOCKS, 2, BLOCK_SIZE, *entry), stored or dtype, device)[:, 1],
        "dst": noise((sum(LENGTHS) + 3, 2, *entry), dtype, device)[:, 0],
        "block_table": table[:, :COLUMNS],
        "cu_seq_lens": ints([0, *itertools.accumulate(LENGTHS)], device),
        "seq_starts": ints(STARTS, device),
    }


def gathered(src_cache, dst, block_table, cu_seq_lens, seq_starts, scale=None, batch=None):
    cache, rows = src_cache.cpu(), dst.cpu().clone()
    if scale is not None:
        cache = (cache.float() * scale).to(rows.dtype)
    for number, (begin, end) in enumerate(list(itertools.pairwise(cu_seq_lens.tolist()))[:batch]):
        tokens = torch.cat([cache[block] for block in block_table[number].tolist()])
        first = 0 if seq_starts is None else seq_starts[number].item()
        rows[begin:end] = tokens[first : first + end - begin]
    return rows


@pytest.mark.parametrize("entry", [(576,), (2, 40), (7,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_sequences_are_copied_from_any_token_on(device, dtype, entry):
    arguments = sequences(device, dtype, entry=entry)
    expected = gathered(**arguments)
    cache_ops.cp_gather_cache(**arguments, batch_size=len(LENGTHS))
    assert same_bits(arguments["dst"], expected)


@pytest.mark.parametrize("batch", [0, 3])
def test_sequences_past_the_batch_are_left_out(device, batch):
    arguments = sequences(device, torch.float16) | {"seq_starts": None}
    expected = gathered(**arguments, batch=batch)
    cache_ops.cp_gather_cache(*list(arguments.values())[:4], batch)
    assert same_bits(arguments["dst"], expected)


@pytest.mark.parametrize("name", ["auto", *FLOAT8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_first_tokens_are_gathered_and_scaled(device, dtype, name):
    arguments = sequences(device, dtype, FLOAT8.get(name))
    scale, tokens = torch.tensor(0.1), 290
    cache, dst, table, cu_seq_lens, starts = arguments.values()
    expected = gathered(**arguments, scale=scale if name in FLOAT8 else None)
    expected[tokens:] = dst[tokens:].cpu()
    owners = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS)).int().to(device)
    cache = cache.view(torch.uint8) if name == "fp8" else cache
    count = torch.tensor(tokens, device=device)  # as vLLM's tests give it
    cache_ops.gather_and_maybe_dequant_cache(
        cache, dst, table, cu_seq_lens, owners, count, name, scale.to(device), starts
    )
    assert same_bits(dst, expected)


@pytest.mark.parametrize(
    ("block", "start", "message"),
    [
        (BLOCKS, 8, rf"\[305\] was {BLOCKS * BLOCK_SIZE}, past the end"),
        (2**31 - 1, 8, r"\[305\] was 8589934588, past the end"),
        (0, COLUMNS * BLOCK_SIZE, "row 305 was token 360, outside"),
        (0, -1, "row 305 was token -1, outside"),
    ],
)
def test_a_row_outside_its_table_or_the_cache_is_skipped_and_reported(
    device, block, start, message
):
    arguments = sequences(device, torch.float16)
    expected = gathered(**arguments, batch=3)
    arguments["block_table"][3] = block
    arguments["seq_starts"][3] = start
    with pytest.raises(kvtier.OutOfRangeError, match=message):
        cache_ops.cp_gather_cache(**arguments, batch_size=len(LENGTHS))
        torch.cuda.synchronize()
        cache_ops.check_indices(device)
    assert same_bits(arguments["dst"], expected)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("src_cache", lambda cache: cache[..., ::2]),
        ("dst", lambda dst: dst[:, :64]),
        ("dst", lambda dst: dst.bfloat16()),
        ("block_table", lambda table: table.long()),
        ("block_table", lambda table: table[:4]),
        ("block_table", lambda table: table[:, ::2]),
        ("cu_seq_lens", lambda starts: starts[:5]),
        ("seq_starts", lambda starts: starts[:4]),
        ("batch_size", lambda _: -1),
    ],
)
def test_a_bad_gather_is_refused_by_name(device, name, spoil):
    arguments = sequences(device, torch.float16) | {"batch_size": len(LENGTHS)}
    before = arguments["dst"].clone()
    with refused(f"^{name} is"):
        cache_ops.cp_gather_cache(**arguments | {name: spoil(arguments[name])})
    assert same_bits(arguments["dst"], before)


@pytest.mark.parametrize(
    "change", [{"num_tokens": 310}, {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8_ds_mla"}]
)
def test_a_bad_count_or_format_is_refused_by_name(change):
    arguments = sequences("cpu", torch.float16) | {"token_to_seq": None, "num_tokens": 1}
    with refused(next(iter(change))):
        cache_ops.gather_and_maybe_dequant_cache(**arguments | change)


def test_a_graph_replays_a_gather_with_new_tables(gpu):
    arguments = sequences(gpu, torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache_ops.cp_gather_cache(**arguments, batch_size=len(LENGTHS))
    for _ in range(2):
        arguments["block_table"].random_(BLOCKS)
        expected = gathered(**arguments)
        graph.replay()
        assert same_bits(arguments["dst"], expected)


@pytest.mark.parametrize("shape", [(0, 4), (1,), (128,), (4, 8, 16, 16), (3, 4099)])
@pytest.mark.parametrize("name", FLOAT8)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensors_of_any_size_are_converted_to_fp8_and_back(device, dtype, name, shape):
    values, scale = noise(shape, dtype, device), torch.tensor(0.17)
    most = torch.finfo(FLOAT8[name]).max
    expected = (values.cpu().float() / scale.expand(shape)).clamp(-most, most).to(FLOAT8[name])
    codes = torch.empty_like(values, dtype=torch.uint8)
    cache_ops.convert_fp8(codes, values, scale.item(), kv_dtype=name)
    assert same_bits(codes, expected.view(torch.uint8))
    cache_ops.convert_fp8(values, codes.view(FLOAT8[name]), scale.item(), name)
    assert same_bits(values, (expected.float() * scale).to(dtype))


def test_a_conversion_follows_both_tensors_strides(device):
    values = noise((9, 5), torch.float16, device).T
    codes = torch.zeros(5, 9, 2, dtype=torch.uint8, device=device)
    cache_ops.convert_fp8(codes[..., 1], values)
    assert same_bits(codes[..., 1], values.cpu().to(FLOAT8["fp8"]).view(torch.uint8))
    assert not codes[..., 0].any()


@pytest.mark.parametrize("number", [int, np.float32, np.int64])
def test_a_conversions_scale_is_a_number_of_any_type(device, number):
    codes = torch.zeros(1, dtype=torch.uint8, device=device)
    cache_ops.convert_fp8(codes, torch.tensor([6.0], device=device), number(2))
    assert codes.view(FLOAT8["fp8"]).item() == 3


def test_a_bad_conversion_is_refused_by_name():
    values, codes = torch.ones(4), torch.zeros(4, dtype=torch.uint8)
    for naming, arguments in {
        "shape of input": (codes[:3], values),
        "fp8 or uint8": (values.half(), values),
        "kv_dtype it must be of float8_e4m3fn": (codes.view(torch.float8_e5m2), values),
        "^input is": (codes, values.double()),
        "^scale is 0": (codes, values, 0.0),
        "kv_dtype is .nvfp4": (codes, values, 1.0, "nvfp4"),
    }.items():
        with refused(naming):
            cache_ops.convert_fp8(*arguments)
    assert not codes.any()


PAIRS = [[0, 1], [1, 2], [2, 3], [7, 7], [9, 0], [5, 4], [6, 4]]


def swapped(src, dst):
    result = dst.cpu().clone()
    for source, destination in PAIRS:
        result[destination] = (result if src is dst else src.cpu())[source].clone()
    return result


@pytest.mark.parametrize("host", [None, "src", "dst"])
@pytest.mark.parametrize("pinned", [False, True])
def test_blocks_are_swapped_within_a_device_and_with_the_host(device, host, pinned):
    tensors = {
        name: noise((blocks, 3, 4, 5), torch.float16, "cpu" if name == host else device)
        for name, blocks in {"src": 10, "dst": 8}.items()
    }
    if host and pinned and device != "cpu":
        tensors[host] = tensors[host].pin_memory()
    src, dst = (tensor.transpose(1, 2) for tensor in tensors.values())
    expected = swapped(src, dst)
    cache_ops.swap_blocks(src, dst, src.stride(0) * src.element_size(), torch.tensor(PAIRS))
    if device != "cpu":
        torch.cuda.synchronize()
    assert same_bits(dst, expected)


def test_a_swap_within_one_tensor_goes_pair_after_pair_and_needs_no_size(device):
    cache = noise((10, 6), torch.float32, device)
    expected = swapped(cache, cache)
    cache_ops.swap_blocks(cache, cache, ints(PAIRS, "cpu"))
    assert same_bits(cache, expected)


def test_the_size_decides_what_a_swapped_block_is(device):
    src, dst = torch.arange(6, device=device), torch.zeros(1, 6, dtype=torch.int64, device=device)
    cache_ops.swap_blocks(src, dst, block_size_in_bytes=16, block_mapping=torch.tensor([[2, 1]]))
    assert dst.tolist() == [[0, 0, 4, 5, 0, 0]]


def test_a_bad_swap_is_refused_by_name_and_copies_nothing(device):
    src, dst = torch.ones(10, 6, device=device), torch.zeros(8, 6, device=device)
    good = torch.tensor([[0, 0]])
    for naming, arguments in {
        r"block_mapping\[1, 1\] is 8, but dst has 8": (src, dst, 24, ints([[0, 0], [9, 8]], "cpu")),
        r"block_mapping\[0, 0\] is -1": (src, dst, 24, torch.tensor([[-1, 0]])),
        r"block_mapping is .*\[pairs, 2\]": (src, dst, 24, good[0]),
        "block_mapping is of type int": (src, dst, 24),
        "block_size_in_bytes is 0": (src, dst, 0, good),
        "block_size_in_bytes is 2.5": (src, dst, 2.5, good),
        "src is .* no gaps": (src[::2], dst, 24, good),
        "dst is .* no gaps": (src, dst.T, 24, good),
        "dst is .* 24 bytes": (src, dst.view(4, 12), good),
        "dst is .* overlap": (dst, dst.view(-1)[1:], 24, good),
    }.items():
        with refused(naming):
            cache_ops.swap_blocks(*arguments)
    assert not dst.any()


def test_an_operator_of_vllms_that_is_lacking_is_refused_by_name():
    assert not hasattr(cache_ops, "swap_blocks_batch")
    with refused("lacks vLLM's indexer_k_quant_and_cache"):
        cache_ops.indexer_k_quant_and_cache()
    assert not hasattr(cache_ops, "anything_else")
