"""SGLang's pools and cache controller, with the plugin loaded.

SGLang has no copies of its own on the CPU, so whatever moves here has moved through kvtier.
"""

import logging
import threading
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.managers import cache_controller
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.l2_transfer import L2Transfer, L2TransferEngine
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host import PoolEntry, mha, mla
from sglang.srt.runtime_context import get_context

import kvtier
from host_client import eventually

LAYERS, PAGES = 3, 12
# The pairs that SGLang's argument resolution lets through.
MODES = [
    ("layer_first", "kernel"),
    ("layer_first", "direct"),
    ("page_first", "kernel"),
    ("page_first_direct", "direct"),
]


@pytest.fixture(autouse=True)
def server_args():
    with get_context().override_server_args():
        yield


def scramble(tensor):
    tensor.view(torch.uint8).random_(256)


def buffers(pool):
    """The bytes of a device pool, by part and layer."""
    parts = (
        [pool.kv_buffer] if isinstance(pool, MLATokenToKVPool) else [pool.k_buffer, pool.v_buffer]
    )
    return [[rows.view(torch.uint8) for rows in part] for part in parts]


def snapshot(*pools):
    """[part, layer, slot, byte], with the layers of `pools` one after another."""
    stacks = [torch.stack([torch.stack(part) for part in buffers(pool)]) for pool in pools]
    return torch.cat(stacks, dim=1).flatten(3)


def overwrite(pool):
    for part in buffers(pool):
        for rows in part:
            scramble(rows)


def device_pool(model, page_size=4, layers=LAYERS, dtype=torch.bfloat16, **options):
    options.update(size=PAGES * page_size, page_size=page_size, dtype=dtype, layer_num=layers)
    options.update(device="cpu", enable_memory_saver=False)
    if model == "mla":
        pool = MLATokenToKVPool(kv_lora_rank=32, qk_rope_head_dim=8, **options)
    else:
        pool = MHATokenToKVPool(head_num=2, head_dim=128, enable_alt_stream=False, **options)
    overwrite(pool)
    return pool


def host_pool(pool, layout="layer_first", drafts=(), **options):
    info, *draft_infos = (each.get_device_pool_infos()[0].buffer_info for each in (pool, *drafts))
    if isinstance(pool, MLATokenToKVPool):
        kind = mla.MLATokenToKVPoolHost
        options.update(target_layer_num=pool.layer_num)
    else:
        kind = mha.get_mha_host_pool_cls(info)
    host = kind(
        info,
        host_to_device_ratio=2,
        host_size=0,
        page_size=pool.page_size,
        layout=layout,
        pin_memory=False,
        device_capacity_tokens=pool.size,
        start_layer=pool.start_layer,
        end_layer=pool.end_layer,
        draft_buffer_infos=draft_infos,
        **options,
    )
    scramble(host.kv_buffer[0])
    return host


def host_snapshot(host):
    """[part, layer, slot, byte], from the pages that SGLang hands to its storage backends."""
    parts = 1 if isinstance(host, mla.MLATokenToKVPoolHost) else 2
    pages = []
    for first in range(0, host.size, host.page_size):
        page = host.get_data_page(first).view(torch.uint8)
        if host.layout == "page_first":
            pages.append(page.view(parts, host.page_size, host.layer_num, -1).transpose(1, 2))
        else:
            pages.append(page.view(parts, host.layer_num, host.page_size, -1))
    return torch.cat(pages, dim=2)


def shuffled_slots(pool, pages):
    chosen = torch.randperm(pool.size // pool.page_size)[:pages]
    return (chosen[:, None] * pool.page_size + torch.arange(pool.page_size)).flatten()


def check_copies(host, pool, io_backend, drafts=()):
    on_host, on_device = host_snapshot(host), snapshot(pool, *drafts)
    host_slots, slots = shuffled_slots(host, 7), shuffled_slots(pool, 7)
    host.backup_from_device_all_layer(pool, host_slots, slots, io_backend)
    on_host[:, :, host_slots] = on_device[:, :, slots]
    assert torch.equal(host_snapshot(host), on_host)

    slots = shuffled_slots(pool, 7)
    for layer, owner in enumerate([pool] * pool.layer_num + list(drafts)):
        host.load_to_device_per_layer(
            owner, host_slots, slots, layer, io_backend, is_draft=owner is not pool
        )
        on_device[:, layer, slots] = on_host[:, layer, host_slots]
        assert torch.equal(snapshot(pool, *drafts), on_device)


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "kvtier"]


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(("layout", "io_backend"), MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("model", ["mha", "mla"])
def test_pools_copy_their_slots_and_nothing_else(
    caplog, model, dtype, layout, io_backend, page_size
):
    caplog.set_level(logging.INFO, "kvtier")
    pool = device_pool(model, page_size, dtype=dtype)
    check_copies(host_pool(pool, layout, io_backend=io_backend), pool, io_backend)
    (message,) = messages(caplog)
    assert message.startswith(f"kvtier moves the KV of {model.upper()}TokenToKVPoolHost ({layout}")


@pytest.mark.parametrize(("layout", "io_backend"), MODES)
@pytest.mark.parametrize("model", ["mha", "mla"])
def test_a_later_pipeline_stage_with_draft_layers(model, layout, io_backend):
    pool = device_pool(model, start_layer=10, end_layer=10 + LAYERS)
    drafts = [device_pool(model, layers=1) for _ in range(2)]
    host = host_pool(pool, layout, drafts)
    check_copies(host, pool, io_backend, drafts)

    before = snapshot(pool, *drafts)
    for layer in (-1, LAYERS, 10):  # not the target's, which SGLang ignores
        host.load_to_device_per_layer(pool, torch.arange(4), torch.arange(4), layer, io_backend)
    assert torch.equal(snapshot(pool, *drafts), before)


@pytest.mark.parametrize(("layout", "io_backend"), MODES)
def test_head_major_pages_keep_their_byte_order(monkeypatch, layout, io_backend):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    pool = device_pool("mha")
    assert pool.k_buffer[0].shape == (PAGES + 1, 2, 4, 128)
    host = host_pool(pool, layout)
    pages = snapshot(pool)
    host.backup_from_device_all_layer(pool, torch.arange(20, 24), torch.arange(8, 12), io_backend)
    assert torch.equal(host_snapshot(host)[:, :, 20:24].flatten(2), pages[:, :, 2])
    for layer in range(LAYERS):
        host.load_to_device_per_layer(
            pool, torch.arange(20, 24), torch.arange(4), layer, io_backend
        )
    pages[:, :, 0] = pages[:, :, 2]
    assert torch.equal(snapshot(pool), pages)


def test_latents_that_are_packed_with_their_scales():
    pool = device_pool("mla", dtype=torch.float8_e4m3fn, use_dsa=True, override_kv_cache_dim=52)
    assert pool.kv_buffer[0].shape[1:] == (1, 52)
    check_copies(host_pool(pool, "page_first", override_kv_cache_dim=52), pool, "kernel")


def test_host_pages_that_are_padded_for_storage(monkeypatch):
    monkeypatch.setattr(mla, "get_storage_page_align", lambda *_: 4096)
    pool = device_pool("mla")
    host = host_pool(pool, "page_first_direct")
    assert not host.kv_buffer.is_contiguous()
    check_copies(host, pool, "direct")


@pytest.mark.parametrize(("layout", "io_backend"), MODES)
@pytest.mark.parametrize("model", ["mha", "mla"])
def test_the_cache_controller_restores_what_it_wrote(monkeypatch, model, layout, io_backend):
    pool = device_pool(model)
    allocator = PagedTokenToKVPoolAllocator(pool.size, 4, pool.dtype, "cpu", pool, need_sort=False)
    host = host_pool(pool, layout, io_backend=io_backend)
    controller = HiCacheController(
        allocator, host, 4, None, threading.Event(), io_backend=io_backend
    )
    written = []
    for pages in (3, 1, 5):
        slots = allocator.alloc(4 * pages)
        written.append((controller.write(slots), snapshot(pool)[:, :, slots]))
    for ack in controller.ack_write_queue:
        ack.finish_event.synchronize()
    allocator.clear()
    overwrite(pool)

    expected = snapshot(pool)
    for host_slots, kv in reversed(written):
        expected[:, :, controller.load(host_slots)] = kv
    controller.start_loading()
    controller.ack_load_queue[0].finish_event.synchronize()
    assert torch.equal(snapshot(pool), expected)

    # SGLang drains its streams after a failure, which PyTorch's CPU streams have no method for.
    monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)
    controller.load(torch.arange(host.size, host.size + 4))
    with pytest.raises(RuntimeError, match=f"a host slot is not from 0 to {host.size - 1}"):
        controller.start_loading()
    assert torch.equal(snapshot(pool), expected)


def test_only_the_lists_of_sglangs_own_kernels_are_uploaded(monkeypatch):
    monkeypatch.setattr(cache_controller, "async_h2d_tensor", lambda slots, device: "uploaded")
    pool, slots = device_pool("mha"), torch.arange(4)
    ours, theirs = host_pool(pool, "page_first"), host_pool(pool, "page_head")
    for kind in (HiCacheController, HybridCacheController):
        controller = object.__new__(kind)
        controller.io_backend, controller.device = "kernel", "cpu"
        lists = []
        for host in (ours, theirs):
            if kind is HiCacheController:
                controller.mem_pool_host = host
                lists.append(controller.move_indices(slots, slots))
            else:
                controller.mem_pool_host = SimpleNamespace()
                lists.append(
                    controller._move_pool_indices(host, slots, slots, write_back_jit=False)
                )
        assert lists[0][0] is slots and lists[1][0] == "uploaded"


@pytest.mark.parametrize("is_translated", [False, True])
@pytest.mark.parametrize(("layout", "io_backend"), MODES)
def test_a_submission_is_one_transfer_with_its_drafts(layout, io_backend, is_translated):
    pool, draft = device_pool("mha"), device_pool("mha", layers=1)
    host = host_pool(pool, layout, [draft])
    host_slots, slots = shuffled_slots(host, 5), shuffled_slots(pool, 5)
    translate = (lambda slots: slots + 4) if is_translated else None
    transfers = [
        L2Transfer(host, pool, host_slots, slots, device_translate=translate),
        L2Transfer(host, draft, host_slots, slots, {0: LAYERS}.get, is_draft=True),
    ]
    expected, on_host = snapshot(pool, draft), host_snapshot(host)
    expected[:, :LAYERS, slots + 4 * is_translated] = on_host[:, :LAYERS, host_slots]
    expected[:, LAYERS, slots] = on_host[:, LAYERS, host_slots]
    arrived = []

    def check_layer(layer):
        arrived.append(layer)
        assert torch.equal(snapshot(pool, draft)[:, [layer, LAYERS]], expected[:, [layer, LAYERS]])

    L2TransferEngine(io_backend).submit_host_to_device(
        transfers, transfer_layer_id_max=LAYERS, on_layer_done=check_layer
    )
    assert arrived == list(range(LAYERS)) and torch.equal(snapshot(pool, draft), expected)
    loads = LAYERS + 1 if is_translated else 1
    eventually(lambda: host._kvtier_copier._engine.stats().load.transfers == loads)


def test_a_destroyed_pool_refuses_copies():
    pool = device_pool("mha")
    host = host_pool(pool)
    host.destroy()
    host.destroy()
    assert host.kv_buffer is None
    with pytest.raises(kvtier.FailedPreconditionError, match="closed"):
        host.backup_from_device_all_layer(pool, torch.arange(4), torch.arange(4), "kernel")


def hisparse_pool():
    with get_context().override_server_args(enable_hisparse=True):
        return host_pool(device_pool("mla"))


def post_capture_pool():
    with envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.override(True):
        return host_pool(device_pool("mha"))


UNSUPPORTED = {
    "asymmetric": ("subclass", lambda: host_pool(device_pool("mha", v_head_dim=64), "page_first")),
    "page_head": ("the layout is page_head", lambda: host_pool(device_pool("mha"), "page_head")),
    "page_unified": ("page_unified", lambda: host_pool(device_pool("mla"), "page_unified")),
    "dcp": ("context parallelism", lambda: host_pool(device_pool("mla"), dcp_size=2)),
    "layer_shard": ("layers", lambda: host_pool(device_pool("mla"), layer_shard_enabled=True)),
    "hisparse": ("HiSparse", hisparse_pool),
    "post_capture": ("POST_CAPTURE_KV_SIZING", post_capture_pool),
}


@pytest.mark.parametrize("case", UNSUPPORTED)
def test_other_pools_keep_sglangs_copies_with_one_line(caplog, case):
    caplog.set_level(logging.INFO, "kvtier")
    reason, make = UNSUPPORTED[case]
    host = make()
    PoolEntry(PoolName.KV, host, None, layer_mapper=int)
    # Only SGLang's own methods look at the IO backend's name.
    with pytest.raises(ValueError, match=r"IO backend.*: none"):
        host.backup_from_device_all_layer(None, torch.arange(128), torch.arange(128), "none")
    with pytest.raises(ValueError, match=r"IO backend.*: none"):
        host.load_to_device_per_layer(None, torch.arange(128), torch.arange(128), 0, "none")
    (message,) = messages(caplog)
    assert message.startswith(f"kvtier leaves {type(host).__name__} to SGLang's own copies")
    assert reason in message


def test_a_pool_of_another_class_is_named_when_hicache_takes_it_on(caplog):
    host = LogicalHostPool(16, 4)
    for _ in range(2):
        PoolEntry(PoolName.KV, host, None, layer_mapper=int)
    (message,) = messages(caplog)
    assert message.startswith("kvtier leaves LogicalHostPool")


def test_a_rank_that_only_allocates_is_left_alone(caplog):
    allocation = mla.MLAHostAllocation(
        dtype=torch.bfloat16,
        kv_lora_rank=32,
        qk_rope_head_dim=8,
        kv_cache_dim=40,
        size_per_token=80,
    )
    sizes = dict(device_capacity_tokens=16, start_layer=0, end_layer=1, target_layer_num=1)
    mla.MLATokenToKVPoolHost(allocation, 2, 0, 4, "layer_first", **sizes).destroy()
    (message,) = messages(caplog)
    assert "no host buffer" in message


def test_a_missing_attribute_fails_the_pools_construction(monkeypatch):
    def forget_buffers(host, *_):
        del host.device_v_buffers

    monkeypatch.setattr(mha.MHATokenToKVPoolHost, "_initialize_transfer_views", forget_buffers)
    with pytest.raises(kvtier.FailedPreconditionError, match=r"not recognise .*device_v_buffers"):
        host_pool(device_pool("mha"))
