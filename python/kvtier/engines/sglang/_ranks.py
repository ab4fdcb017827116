"""The ranks that keep one prefix tree between them, and so must take every turn alike."""

import secrets
from typing import Any

import torch
import torch.distributed as distributed


class Ranks:
    """Every rank must make the same calls in the same order, the constructor included."""

    def __init__(self, params: Any) -> None:
        groups = (params.attn_tp_cache_group, params.tp_cache_group)
        self._group = next(
            (each for each in groups if each is not None and distributed.get_world_size(each) > 1),
            None,
        )
        self.count: int = 1
        self.rank: int = 0
        token = [secrets.token_hex(16)]
        if self._group is not None:
            self.count = distributed.get_world_size(self._group)
            self.rank = distributed.get_rank(self._group)
            first = distributed.get_global_rank(self._group, 0)
            distributed.broadcast_object_list(token, first, self._group)
        # Equal on these ranks, and on no others.
        self.token = token[0]

    def all(self, vote: bool) -> bool:
        if self._group is None:
            return vote
        votes = torch.tensor([int(vote)], device="cpu")
        distributed.all_reduce(votes, distributed.ReduceOp.MIN, self._group)
        return bool(votes.item())
