"""One of vLLM's requests in a HostCache: its keys, its fetches, and the hits of one step."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from hashlib import blake2s
from typing import Any, NamedTuple

import kvtier
from kvtier.engines.vllm._interface import base

# A request that has waited so long for the stores computes what has not come.
_LONGEST_FETCH_SECONDS = 10.0
# Of a recurrent group, whose last snapshot may lie some way back.
_SNAPSHOTS_TO_FETCH = 32


class Group(NamedTuple):
    tokens: int
    """Of a chunk."""
    hashes: int
    """How many of vLLM's block hashes a chunk spans."""
    window: int | None
    """In chunks. None for full attention, whose chunks form a chain."""


class SharedRequest:
    """vLLM asks for one key at a time, so the first question in a step is put for many."""

    def __init__(
        self, cache: kvtier.HostCache, groups: Mapping[int, Group], request: Any, namespace: bytes
    ) -> None:
        self._cache = cache
        self._groups = groups
        self._request = request
        self._namespace = namespace
        self._page_keys: dict[bytes, bytes] = {}
        # By group: the keys that it has loaded or offered, by their last token.
        self._used: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        # By the first key that each was started for, with the time at which it is given up.
        self._fetches: dict[bytes, tuple[kvtier.HostFetch, float]] = {}
        self._asked_of_stores: set[bytes] = set()
        # What this step has found.
        self._held: dict[bytes, int] = {}
        self._present: dict[bytes, bool] = {}

    @property
    def adapter(self) -> Any:
        return self._request.lora_request

    def move_to(self, namespace: bytes) -> None:
        """Between two steps."""
        self.stop_fetches()
        self._namespace = namespace
        self._page_keys.clear()
        self._used.clear()

    def page_keys(self, keys: Iterable[bytes]) -> list[bytes]:
        known, namespace = self._page_keys, self._namespace
        return [
            known.get(key) or known.setdefault(key, blake2s(key, key=namespace).digest())
            for key in keys
        ]

    def find(self, key: bytes, context: Any, *, may_fetch: bool) -> bool | None:
        """True holds it until the step ends. None says that a store may yet bring it."""
        if key in self._held:
            return True
        if self._present.get(key) is False:
            return False
        if self._is_fetching():
            return None
        group = base.get_offload_group_idx(key)
        keys, place = self._neighbours(key, group, context)
        if self._groups[group].window is None:
            return self._find_in_chain(keys[place:], may_fetch)
        return self._find_in_windows(keys[: place + 1], self._groups[group], may_fetch)

    def came_from_a_store(self, key: bytes) -> bool:
        return key in self._asked_of_stores

    def take_holds(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of hits, whose holds are the caller's from now on."""
        self.stop_fetches()
        return [self._held.pop(key) for key in keys]

    def end_step(self) -> None:
        """Lets go of the hits that were not taken."""
        if self._held:
            self._cache.release(self.page_keys(self._held))
        self._held.clear()
        self._present.clear()

    def stop_fetches(self) -> None:
        """A request that is preempted may ask the stores again."""
        for fetch, _ in self._fetches.values():
            fetch.close()
        self._fetches.clear()

    def note_use(self, keys: Iterable[bytes], context: Any) -> dict[int, list[bytes]]:
        """Returns `keys` by group. vLLM lists them group after group, each in token order."""
        by_group = defaultdict(list)
        for key in keys:
            group = base.get_offload_group_idx(key)
            self._used[group][context.get_offload_key_position(key)] = key
            by_group[group].append(key)
        return by_group

    def used(self) -> dict[int, list[bytes]]:
        """Page keys by group, in token order."""
        return {
            group: self.page_keys(keys[end] for end in sorted(keys))
            for group, keys in self._used.items()
        }

    def parent_of(self, key: bytes, context: Any) -> bytes | None:
        """The page key of the last whole chunk before `key`."""
        group = base.get_offload_group_idx(key)
        before = (context.get_offload_key_position(key) - 1) // self._groups[group].tokens
        return self.page_keys(self._keys(group)[before - 1 : before])[0] if before else None

    def _keys(self, group: int) -> list[bytes]:
        step = self._groups[group].hashes
        suffix = base.make_offload_key(b"", group)
        return [digest + suffix for digest in self._request.block_hashes[step - 1 :: step]]

    def _neighbours(self, key: bytes, group: int, context: Any) -> tuple[list[bytes], int]:
        """The group's keys and the place of `key`. One that ends inside a chunk stands alone."""
        place, rest = divmod(context.get_offload_key_position(key) - 1, self._groups[group].tokens)
        keys = self._keys(group) if rest + 1 == self._groups[group].tokens else []
        return (keys, place) if keys[place : place + 1] == [key] else ([key], 0)

    def _find_in_chain(self, keys: list[bytes], may_fetch: bool) -> bool | None:
        page_keys = self.page_keys(keys)
        if may_fetch and keys[0] not in self._fetches:
            in_memory = self._cache.lookup(page_keys)
            if in_memory < len(keys) and self._start(keys[0], self._cache.start_fetch(page_keys)):
                self._asked_of_stores.update(keys[in_memory:])
                return None
        keys = keys[: next((i for i, key in enumerate(keys) if key in self._held), len(keys))]
        pages = self._cache.hold(page_keys[: len(keys)])
        self._held.update(zip(keys, pages, strict=False))
        self._present.update(dict.fromkeys(keys[len(pages) :], False))
        return bool(pages)

    def _find_in_windows(self, keys: list[bytes], group: Group, may_fetch: bool) -> bool | None:
        """vLLM looks from the last of `keys` backwards, for the first whole window."""
        window = (group.window or 0) + 1
        if keys[-1] not in self._present:
            found = dict(zip(keys, self._cache.lookup_each(self.page_keys(keys)), strict=True))
            wanted = keys[-(_SNAPSHOTS_TO_FETCH if group.window == 1 else window) :]
            missing = [key for key in wanted if not found[key]]
            if may_fetch and missing and keys[-1] not in self._fetches:
                fetch = self._cache.start_fetch_each(self.page_keys(missing))
                if self._start(keys[-1], fetch):
                    self._asked_of_stores.update(missing)
                    return None
            self._present = found | self._present
        if not self._present[keys[-1]]:
            return False
        run = [key for key in keys[-window:] if self._present[key] and key not in self._held]
        for key, page in zip(run, self._cache.hold_each(self.page_keys(run)), strict=True):
            if page is None:
                self._present[key] = False
            else:
                self._held[key] = page
        return keys[-1] in self._held

    def _start(self, key: bytes, fetch: kvtier.HostFetch) -> bool:
        """Returns whether the stores were asked. Without any, a fetch is done at once."""
        self._fetches[key] = fetch, time.monotonic() + _LONGEST_FETCH_SECONDS
        return not fetch.done

    def _is_fetching(self) -> bool:
        now = time.monotonic()
        return any(now < end and not fetch.done for fetch, end in self._fetches.values())
