"""The copies of vLLM's worker, on tensors with vLLM's strides. tests/engines has vLLM itself."""

import gc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import kvtier
from kvtier.engines.vllm._copier import BlockCopier
from support import run_python

LAYERS, BLOCKS, HEADS, HEAD_BYTES = 3, 24, 2, 16 * 512
PAGE = HEADS * HEAD_BYTES

# What vLLM makes of its one allocation in each kind of layout.
LAYOUTS = {
    "layers outermost": lambda raw: list(raw.view(LAYERS, BLOCKS, PAGE)),
    "heads outside blocks": lambda raw: list(raw.view(LAYERS * HEADS, BLOCKS, HEAD_BYTES)),
    "blocks outermost": lambda raw: [raw.view(BLOCKS, LAYERS * PAGE)],
    "layers reserved larger": lambda raw: list(raw.view(LAYERS, 2 * BLOCKS, -1)[:, :BLOCKS]),
    "odd pages inside blocks": lambda raw: list(
        raw.view(BLOCKS, -1)[:, :9000].split([8191, 809], 1)
    ),
}


def random_bytes(device):
    return torch.randint(-128, 128, (LAYERS * BLOCKS * PAGE,), dtype=torch.int8, device=device)


def pointers(tensors, groups, blocks, firsts=None):
    """vLLM's description of `blocks`, which has a list for each group."""
    addresses = [
        tensors[i][block].data_ptr()
        for group, own in zip(groups, blocks, strict=True)
        for i in group
        for block in own
    ]
    return SimpleNamespace(
        ptrs=np.array(addresses, dtype=np.uint64),
        group_block_counts=[len(own) for own in blocks],
        block_indices=firsts or [0] * len(groups),
    )


def host_pool(pages):
    return lambda device: kvtier.HostPool(device, pages=pages)


class Rig:
    def __init__(self, device, layout="layers outermost", groups=None, **options):
        self.raw = random_bytes(device)
        self.split = LAYOUTS[layout]
        self.tensors = self.split(self.raw)
        self.groups = groups or [range(len(self.tensors))]
        pages = 8 * options.get("blocks_per_chunk", 1)
        self.copier = BlockCopier(self.tensors, self.groups, host_pool(pages), **options)

    def at(self, *blocks, firsts=None):
        return pointers(self.tensors, self.groups, blocks, firsts)

    def finish(self, *jobs):
        self.copier.wait(jobs)
        outcomes = self.copier.take_ended()
        assert sorted(outcome.job for outcome in outcomes) == sorted(jobs)
        return outcomes

    def check_moved(self, before, sources, destinations):
        """Those blocks have been copied, and no other byte has changed."""
        expected = before.clone()
        for old, new in zip(self.split(before), self.split(expected), strict=True):
            new[destinations] = old[sources]
        assert torch.equal(self.raw, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_round_trip(device, layout):
    rig = Rig(device, layout)
    before = rig.raw.clone()
    rig.copier.store(1, rig.at([3, 4, 5, 23, 0]), [7, 0, 1, 2, 4])
    (stored,) = rig.finish(1)
    rig.copier.load(2, [0, 1, 2, 7], rig.at([9, 8, 22, 10]))
    (loaded,) = rig.finish(2)
    rig.check_moved(before, [4, 5, 23, 3], [9, 8, 22, 10])
    block_bytes = sum(tensor.shape[1] for tensor in rig.tensors)
    assert (stored.success, stored.bytes) == (True, 5 * block_bytes)
    assert (loaded.success, loaded.bytes) == (True, 4 * block_bytes)


def test_groups_that_begin_and_end_inside_chunks(device):
    rig = Rig(device, groups=[[0, 1, 2], [], [2, 0], [1]], blocks_per_chunk=3)
    before = rig.raw.clone()
    job = rig.at([1, 2, 3, 4, 5, 6], [20, 21, 22], [7, 0, 0], [], firsts=[0, 0, 6, 0])
    rig.copier.store(1, job, [5, 2, 3, 7])
    rig.finish(1)
    rig.copier.load(2, [5, 2, 3, 7], rig.at([11, 12, 13], [23], [14], [], firsts=[2, 2, 6, 0]))
    rig.finish(2)
    rig.check_moved(before, [3, 4, 5, 7], [11, 12, 13, 14])


def test_a_page_stored_from_the_null_block_is_not_loaded(device):
    rig = Rig(device, blocks_per_chunk=2, null_block=0)
    before = rig.raw.clone()
    rig.copier.store(1, rig.at([0, 7]), [3])
    rig.finish(1)
    rig.copier.load(2, [3], rig.at([10, 11]))
    rig.copier.load(3, [3], rig.at([12], firsts=[1]))
    assert [outcome.success for outcome in rig.finish(2, 3)] == [False, True]
    rig.copier.store(4, rig.at([5, 6]), [3])
    rig.finish(4)
    rig.copier.load(5, [3], rig.at([13, 14]))
    rig.finish(5)
    rig.check_moved(before, [7, 5, 6], [12, 13, 14])


def test_a_job_with_nothing_for_this_rank_succeeds(device):
    rig = Rig(device, groups=[[0, 1, 2], []])
    rig.copier.store(1, rig.at([], [4]), [0])
    assert rig.finish(1)[0].success


def test_a_job_that_cannot_start_fails_alone(device, caplog):
    rig = Rig(device)
    before = rig.raw.clone()
    rig.copier.store(1, rig.at([1]), [0])
    rig.copier.store(2, rig.at([2]), [8])
    rig.copier.load(3, [8], rig.at([3]))
    assert [outcome.success for outcome in rig.finish(1, 2, 3)] == [True, False, False]
    assert "load job 3 failed" in caplog.text
    rig.copier.load(4, [0], rig.at([4]))
    rig.finish(4)
    rig.check_moved(before, [1], [4])
    assert rig.copier.take_ended() == []


def test_a_job_that_is_not_understood_raises():
    rig = Rig("cpu")
    with pytest.raises(RuntimeError, match="6 addresses and 3 chunks; its groups need 6 and 2"):
        rig.copier.store(1, rig.at([1, 2]), [0, 1, 2])
    shifted = rig.at([1])
    shifted.ptrs += 16
    with pytest.raises(RuntimeError, match="not the start of a block"):
        rig.copier.load(2, [0], shifted)
    assert rig.copier.take_ended() == []


def test_closing_finishes_the_jobs_and_lets_go_of_the_tensors(device):
    rig = Rig(device)
    before = rig.raw.clone()
    rig.copier.store(1, rig.at([1]), [0])
    rig.finish(1)
    rig.copier.load(2, [0], rig.at([2]))
    rig.copier.close()
    rig.copier.close()
    rig.check_moved(before, [1], [2])
    storage = StorageWeakRef(rig.raw.untyped_storage())
    del rig.raw, rig.tensors
    gc.collect()
    assert storage.expired()


def test_importing_the_package_imports_no_engine():
    code = "import sys, kvtier.engines.vllm._copier; print({'vllm', 'torch'} & set(sys.modules))"
    assert run_python("-c", code) == "set()\n"


def hold_current_stream():
    """Returns an event that passes when the hold ends."""
    torch.cuda._sleep(1_000_000_000)
    return torch.cuda.current_stream().record_event()


def test_jobs_run_behind_the_current_stream_without_blocking(gpu):
    rig = Rig(gpu)
    before = torch.empty_like(rig.raw)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The first round loads PyTorch's kernels, which waits for the device and so ends a hold.
        for kernels_loaded in (False, True):
            hold = hold_current_stream()
            rig.raw.neg_()  # the forward pass
            before.copy_(rig.raw)
            rig.copier.store(1, rig.at([1, 2]), [0, 1])
            if kernels_loaded:
                assert rig.copier.take_ended() == [] and not hold.query()
            rig.finish(1)

            hold = hold_current_stream()
            for tensor in rig.tensors:
                tensor[5:7].zero_()  # vLLM zeroes new blocks
            rig.copier.load(2, [0, 1], rig.at([5, 6]))
            if kernels_loaded:
                assert rig.copier.take_ended() == [] and not hold.query()
            rig.finish(2)
            rig.check_moved(before, [1, 2], [5, 6])


def test_an_urgent_load_overtakes(gpu):
    rig = Rig(gpu, urgent_loads=True)
    rig.copier.store(1, rig.at([1]), [0])
    rig.finish(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        hold = hold_current_stream()
        rig.copier.load(2, [0], rig.at([2]))
    rig.copier.load(3, [0], rig.at([3]), urgent=True)
    rig.finish(3)
    assert not hold.query()
    rig.finish(2)


def test_jobs_between_the_replays_of_a_graph(gpu):
    rig = Rig(gpu)
    rig.copier.store(0, rig.at([1]), [7])
    rig.copier.wait({0})
    rig.raw[:PAGE].add_(0)  # loads the kernel
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert [outcome.job for outcome in rig.copier.take_ended()] == [0]
        for tensor in rig.tensors:
            tensor[1].add_(1)
    first = [tensor[1].clone() for tensor in rig.tensors]
    for job in range(1, 5):
        graph.replay()
        rig.copier.store(job, rig.at([1]), [job])
        rig.finish(job)
    rig.copier.load(5, [1, 2, 3, 4], rig.at([11, 12, 13, 14]))
    rig.finish(5)
    for tensor, block in zip(rig.tensors, first, strict=True):
        assert torch.equal(tensor[11:15], torch.stack([block + i for i in range(1, 5)]))


def test_memory_mapped_in_pieces_and_mapped_anew(gpu):
    """vLLM's cache is such memory, and sleep unmaps it. PyTorch reads the setting at start-up."""
    code = f"""
import os, sys
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
sys.path.insert(0, {str(Path(__file__).parent)!r})
import test_vllm_worker
test_vllm_worker.check_remapping()
"""
    run_python("-c", code)


def check_remapping():
    size = 2 * 40 * 3_000_000  # many mappings, and blocks that straddle them
    anchor = torch.empty(64 << 20, dtype=torch.int8, device="cuda")  # keeps the addresses reserved
    raw = torch.randint(-128, 128, (size,), dtype=torch.int8, device="cuda")
    tensors = list(raw.view(2, 40, -1))
    copier = BlockCopier(tensors, [[0, 1]], host_pool(40))
    job, address, expected = pointers(tensors, [[0, 1]], [range(40)]), raw.data_ptr(), raw.cpu()
    copier.store(1, job, range(40))
    torch.cuda.synchronize()  # all that vLLM does before it unmaps
    raw.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    copier.wait({1})
    assert [outcome.success for outcome in copier.take_ended()] == [True]

    raw.untyped_storage().resize_(size)
    assert raw.data_ptr() == address > anchor.data_ptr(), "PyTorch chose other addresses"
    raw.zero_()
    copier.load(2, range(40), job)
    copier.wait({2})
    assert torch.equal(raw.cpu(), expected)
