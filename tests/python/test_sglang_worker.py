"""The SGLang plugin's copies, on tensors with SGLang's shapes. tests/engines has SGLang itself."""

import math
import mmap

import pytest
import torch

import kvtier
from kvtier.engines.sglang._copier import SlotCopier
from support import refused, run_python, same_bits

LAYOUTS = ["layer_first", "page_first", "page_first_direct"]
LAYERS, DEVICE_PAGES, HOST_PAGES = 3, 24, 40
# The parts of a layer, a row, and how it is stored.
MODELS = {
    "mha": (2, (2, 64), torch.bfloat16),
    "mha_fp8": (2, (1, 24), torch.uint8),
    "mla": (1, (1, 576), torch.bfloat16),
}
HOLD_CYCLES = 2_000_000_000  # about a second


def scramble(tensor):
    raw = tensor.view(torch.uint8)
    raw.copy_(torch.randint(256, raw.shape, dtype=torch.uint8))
    return tensor


class Rig:
    """A device pool and a host pool of random bytes, and a model of what they should hold."""

    def __init__(self, device, model, layout, page_size, strided=False, draft_layers=0):
        parts, row, dtype = MODELS[model]
        self.device, self.layout, self.page_size = device, layout, page_size
        slots = DEVICE_PAGES * page_size
        if strided:  # unified memory keeps all of a token's rows together
            arena = scramble(torch.empty(slots, LAYERS, parts, *row, dtype=dtype, device=device))
            self.layers = [part.unbind(1) for part in arena.unbind(2)]
        else:
            self.layers = [
                [
                    scramble(torch.empty(slots, *row, dtype=dtype, device=device))
                    for _ in range(LAYERS)
                ]
                for _ in range(parts)
            ]
        order = {
            "layer_first": (LAYERS, HOST_PAGES * page_size),
            "page_first": (HOST_PAGES * page_size, LAYERS),
            "page_first_direct": (HOST_PAGES, LAYERS, page_size),
        }[layout]
        shape = (parts, *order, *row)
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize)
        self.host = scramble(torch.frombuffer(memory, dtype=dtype).view(shape))
        self.registered = self.register() if device != "cpu" else []
        self.expected_host = self.host.clone()
        self.expected_layers = [[rows.cpu().clone() for rows in part] for part in self.layers]
        self.copier = SlotCopier(self.layers, self.host.unbind(), layout, page_size, draft_layers)

    def register(self):
        """SGLang pins a page-first buffer in pieces of whole pages, and the other in one."""
        begin, end = self.host.data_ptr(), self.host.data_ptr() + self.host.nbytes
        step = math.lcm(self.host[0].nbytes // HOST_PAGES, mmap.PAGESIZE)
        starts = range(begin, end, end - begin if self.layout == "layer_first" else step)
        for start in starts:
            size = min(starts.step, end - start)
            assert int(torch.cuda.cudart().cudaHostRegister(start, size, 0)) == 0
        return starts

    def close(self):
        self.copier.close()
        for start in self.registered:  # fails if kvtier has undone a registration
            assert int(torch.cuda.cudart().cudaHostUnregister(start)) == 0

    def slots(self, pages, count):
        chosen = torch.randperm(pages)[:count]
        return (chosen[:, None] * self.page_size + torch.arange(self.page_size)).flatten()

    def pairs(self, count):
        return self.slots(HOST_PAGES, count), self.slots(DEVICE_PAGES, count)

    def host_index(self, part, layer, slots):
        if self.layout == "layer_first":
            return part, layer, slots
        if self.layout == "page_first":
            return part, slots, layer
        return part, slots // self.page_size, layer, slots % self.page_size

    def expect_backup(self, host, device):
        for part, layers in enumerate(self.expected_layers):
            for layer, rows in enumerate(layers):
                index = self.host_index(part, layer, host)
                self.expected_host.view(torch.uint8)[index] = rows.view(torch.uint8)[device]

    def expect_load(self, host, device, layer):
        for part, layers in enumerate(self.expected_layers):
            index = self.host_index(part, layer, host)
            layers[layer].view(torch.uint8)[device] = self.expected_host.view(torch.uint8)[index]

    def check(self):
        """It waits for the current stream alone, as SGLang does."""
        if self.device != "cpu":
            torch.cuda.current_stream().synchronize()
        assert same_bits(self.host, self.expected_host)
        for part, expected in zip(self.layers, self.expected_layers, strict=True):
            assert all(map(same_bits, part, expected))


@pytest.fixture
def make_rig():
    rigs = []

    def make(*arguments, **options):
        rigs.append(Rig(*arguments, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


def places(device):
    """Where the host list and the device list are: direct IO, staged write-back, kernel IO."""
    return sorted({("cpu", "cpu"), ("cpu", device), (device, device)})


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("model", "strided"), [("mha", False), ("mha", True), ("mha_fp8", False), ("mla", False)]
)
def test_copies_change_their_slots_and_nothing_else(
    make_rig, device, model, strided, layout, page_size
):
    rig = make_rig(device, model, layout, page_size, strided)
    for host_place, device_place in places(device):
        for count in (0, 1, 9, DEVICE_PAGES):
            host, slots = rig.pairs(count)
            rig.copier.backup(host.to(host_place), slots.to(device_place))
            rig.expect_backup(host, slots)
            rig.check()
            host, slots = rig.pairs(count)
            lists = host.to(host_place), slots.to(device_place)
            for layer in range(LAYERS):
                rig.copier.load(*lists, layer)
                rig.expect_load(host, slots, layer)
                rig.check()


@pytest.mark.parametrize("draft_layers", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_loads_of_all_layers_bring_each_by_its_call(make_rig, device, layout, draft_layers):
    rig = make_rig(device, "mha", layout, 16, draft_layers=draft_layers)
    for host_place, device_place in places(device):
        host, slots = rig.pairs(10)
        halves = list(
            zip(host.to(host_place).chunk(2), slots.to(device_place).chunk(2), strict=True)
        )
        seen = {}
        with rig.copier.loading_all_layers():
            for layer in (2, 0, 1) if draft_layers else range(LAYERS):
                for lists in halves:
                    rig.copier.load(*lists, layer)
                seen[layer] = rig.layers[1][layer].clone()
                rig.expect_load(host, slots, layer)
        assert all(same_bits(seen[layer], rig.expected_layers[1][layer]) for layer in seen)
        rig.check()

        # Afterwards a call moves its own layer alone again.
        host, slots = rig.pairs(3)
        rig.copier.load(host.to(host_place), slots.to(device_place), 2)
        rig.expect_load(host, slots, 2)
        rig.check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lists_may_be_strided_int32_and_end_within_a_page(make_rig, device, layout):
    rig = make_rig(device, "mha", layout, 16)
    host, slots = rig.pairs(5)
    rig.copier.backup(host.to(device)[1::3], slots.to(device, torch.int32)[1::3])
    rig.expect_backup(host[1::3], slots[1::3])
    rig.copier.load(host.to(device)[:37:2], slots.to(device, torch.int32)[1:38:2], 2)
    rig.expect_load(host[:37:2], slots[1:38:2], 2)
    rig.check()


def test_a_copy_is_complete_when_the_stream_is(device):
    # Large enough to be still running if the call did not make the stream wait.
    rows = torch.ones(4096, 1, 4096, dtype=torch.float16, device=device)
    host = torch.zeros(1, *rows.shape, dtype=rows.dtype, pin_memory=device != "cpu")
    copier = SlotCopier([[rows]], [host], "layer_first", 16)
    slots = torch.arange(len(rows), device=device)
    copier.backup(slots, slots)
    assert slots[-1].item() and host[0, -1, 0, -1] == 1  # item() waits for the stream
    host.fill_(2)
    copier.load(slots, slots, 0)
    assert rows[-1, 0, -1] == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_side_streams_and_events_order_copies_without_blocking(make_rig, gpu, layout):
    rig = make_rig(gpu, "mha", layout, 16)
    to_host, to_device = torch.cuda.Stream(), torch.cuda.Stream()
    keys = rig.layers[0]
    for host_place, device_place in places(gpu):
        # The first round loads the kernels, which waits for the device.
        for held in (False, True):
            host, slots = rig.pairs(9)
            fresh = rig.slots(DEVICE_PAGES, 9)
            lists = [host.to(host_place), slots.to(device_place), fresh.to(device_place)]
            written = scramble(torch.empty_like(keys[0]))
            rig.expected_layers[0][0] = written.cpu()
            seen = [torch.empty_like(rows) for rows in keys]

            torch.cuda._sleep(HOLD_CYCLES if held else 1)
            keys[0].copy_(written)  # a forward pass
            forward = torch.cuda.current_stream().record_event()
            with torch.cuda.stream(to_host):
                forward.wait()
                rig.copier.backup(lists[0], lists[1])
                saved = to_host.record_event()
            with torch.cuda.stream(to_device):
                saved.wait()
                arrivals = []
                for layer in range(LAYERS):
                    rig.copier.load(lists[0], lists[2], layer)
                    arrivals.append(to_device.record_event())
            for layer, arrival in enumerate(arrivals):
                arrival.wait()
                seen[layer].copy_(keys[layer])
            assert not (held and forward.query()), "a call has blocked"

            rig.expect_backup(host, slots)
            saved.synchronize()
            assert same_bits(rig.host, rig.expected_host)
            for layer in range(LAYERS):
                rig.expect_load(host, fresh, layer)
            assert all(map(same_bits, seen, rig.expected_layers[0]))
            rig.check()


# With 80 layers and pages of one token, 1,638 slots are the most that stay in host memory.
@pytest.mark.parametrize("tokens", [1600, 20_000])
def test_three_long_loads_with_lists_in_host_memory_do_not_block(device, tokens):
    on_gpu = device != "cpu"
    rows = torch.zeros(80, 3 * tokens, 1, 4, device=device)
    host = torch.empty(rows.shape, pin_memory=on_gpu)
    copier = SlotCopier([rows.unbind()], [host], "layer_first", 1)
    # The first round loads the kernels, which waits for the device.
    for held in (False, True) if on_gpu else (False,):
        host.normal_()
        sources, targets = torch.randperm(3 * tokens), torch.randperm(3 * tokens)
        if held:
            torch.cuda._sleep(HOLD_CYCLES)
            forward = torch.cuda.current_stream().record_event()
        for lists in zip(sources.chunk(3), targets.chunk(3), strict=True):
            for layer in range(len(rows)):
                copier.load(*lists, layer)
        assert not (held and forward.query()), "a call has blocked"
        assert torch.equal(rows.cpu()[:, targets], host[:, sources])


def test_a_list_on_the_gpu_may_be_dropped_after_the_call(make_rig, gpu):
    rig = make_rig(gpu, "mla", "page_first", 16)
    for held in (False, True):
        host, slots = rig.pairs(9)
        lists = host.to(gpu), slots.to(gpu)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda._sleep(HOLD_CYCLES if held else 1)
            rig.copier.backup(*lists)
        del lists
        for reuse in [torch.empty_like(host, device=gpu) for _ in range(4)]:
            reuse.zero_()
        side.synchronize()
        rig.expect_backup(host, slots)
        rig.check()


def test_bad_lists_in_host_memory_raise_and_change_nothing(make_rig, device):
    rig = make_rig(device, "mha", "page_first", 1)
    for host, slots, error in [
        ([0, HOST_PAGES], [0, 1], "host.* from 0 to 39"),
        ([0, 1], [0, DEVICE_PAGES], "device.* from 0 to 23"),
        ([0, 1], [-1, 1], "device.* from 0 to 23"),
        ([3, 3], [4, 4], "listed twice"),
        ([0, 1], [0], "one length"),
    ]:
        lists = torch.tensor(host), torch.tensor(slots)
        with pytest.raises((kvtier.InvalidArgumentError, RuntimeError), match=error):
            rig.copier.backup(*lists)
        for layer in (1, 2, 0):
            with pytest.raises((kvtier.InvalidArgumentError, RuntimeError), match=error):
                rig.copier.load(*lists, layer)
    with refused("layers"):
        rig.copier.load(torch.tensor([0]), torch.tensor([0]), LAYERS)
    rig.check()


# A failed assertion on the GPU ends the process's use of CUDA.
BAD_SLOT = """
import os, sys, torch, kvtier
from kvtier.engines.sglang._copier import SlotCopier
device, call, bad_list = sys.argv[1:]
rows, host = torch.zeros(8, 1, 64, device=device), torch.zeros(1, 8, 1, 64)
copier = SlotCopier([[rows]], [host], "layer_first", 4)
lists = torch.tensor([[0, 1 + 7 * (name == bad_list)] for name in ("host", "device")]).to(device)
try:
    copier.backup(*lists) if call == "backup" else copier.load(*lists, 0)
    torch.cuda.current_stream().record_event().synchronize()
except (RuntimeError, kvtier.Error) as error:
    print(error, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(("call", "bad_list"), [("backup", "host"), ("load", "device")])
def test_a_bad_slot_on_the_gpu_fails_the_next_event(gpu, call, bad_list):
    assert "assert" in run_python("-c", BAD_SLOT, gpu, call, bad_list)


def test_buffers_that_do_not_fit_are_refused(device):
    rows = [torch.zeros(8, 2, 4, device=device) for _ in range(2)]
    host = torch.zeros(2, 16, 2, 4)
    for layers, buffer, layout, naming in [
        (rows, host, "page_head", "the layout is page_head"),
        (rows, host, "page_first", "the device has 2 layers and the host 16"),
        ([], host[:0], "layer_first", "the device has 0 layers"),
        ([rows[0], rows[1][:0]], host, "layer_first", r"layer 1 is \[0, 2, 4\]"),
        ([each.view(2, 4, 2, 4) for each in rows], host, "layer_first", r"slots of \[2, 4\]"),
        (rows, host.int(), "layer_first", "of torch.int32"),
    ]:
        with refused(naming):
            SlotCopier([layers], [buffer], layout, 4)


def test_the_entry_point_imports_no_engine_until_it_is_turned_on():
    program = """
import os, sys
os.environ.pop("KVTIER_SGLANG", None)
from kvtier.engines.sglang_plugin import register
register()
print({"sglang", "torch"} & set(sys.modules))
"""
    assert run_python("-c", program) == "set()\n"
