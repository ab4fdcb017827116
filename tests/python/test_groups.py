"""Layer groups, through a small model that really attends and recurs in the cache's pages."""

import pytest
import torch

import kvtier

PAGE, WIDTH, WINDOW, CHUNK = 4, 8, 10, 12
# Layer 4 reads layer 1's KV, and layer 5 keeps nothing.
KINDS = ["full", "window", "recurrent", "chunked", "window", None]


def make_model():
    attention = kvtier.KvGeometry.mha(
        layers=1, kv_heads=1, head_dim=WIDTH, dtype="float32", page_size=PAGE
    )
    state = kvtier.KvGeometry.from_planes(
        [kvtier.PlaneSpec(layer=0, page_bytes=4 * WIDTH)], dtype="float32", page_size=PAGE
    )
    groups = [
        kvtier.LayerGroup(geometry=attention),
        kvtier.LayerGroup(geometry=attention, kind="window", window=WINDOW, layers=[1]),
        kvtier.LayerGroup(geometry=state, kind="recurrent", layers=[2]),
        kvtier.LayerGroup(geometry=attention, kind="chunked", window=CHUNK, layers=[3]),
    ]
    return kvtier.ModelGeometry(groups, shared_layers={4: 1}, layers=len(KINDS))


def attend(kind, x, positions, keys, values):
    queries, seen = positions[:, None], torch.arange(len(keys), device=x.device)
    mask = seen <= queries
    if kind == "window":
        mask &= seen > queries - WINDOW
    if kind == "chunked":
        mask &= seen // CHUNK == queries // CHUNK
    return x + (x @ keys.T).masked_fill(~mask, -torch.inf).softmax(-1) @ values


def recur(x, state):
    states = [state := torch.tanh(0.9 * state + row) for row in x]
    return x + torch.stack(states), state


class Engine:
    def __init__(self, device, **options):
        self.model = make_model()
        sizes = self.model.split(
            device_bytes="32KiB", host_bytes="64KiB", sequence_tokens=64, step_tokens=64
        )
        self.pools = [
            kvtier.DevicePool(group.geometry, device=device, pages=pages.device)
            for group, pages in zip(self.model.groups, sizes, strict=True)
        ]
        pairs = [
            (pool, kvtier.HostPool(pool, pages=pages.host))
            for pool, pages in zip(self.pools, sizes, strict=True)
        ]
        identity = kvtier.ModelIdentity(model="toy")
        self.cache = kvtier.KvCache(self.model, pairs, identity=identity, **options)
        random = torch.Generator().manual_seed(1)
        self.embeddings = torch.randn(100, WIDTH, generator=random).to(device)
        self.weights = (torch.randn(len(KINDS), 2, WIDTH, WIDTH, generator=random) / 8).to(device)

    def uncached(self, tokens):
        x = self.embeddings[tokens]
        positions = torch.arange(len(tokens), device=x.device)
        kv = {}
        for layer, kind in enumerate(KINDS[:5]):
            if kind == "recurrent":
                x, _ = recur(x, 0)
                continue
            kv[layer] = kv[1] if layer == 4 else x @ self.weights[layer]
            x = attend(kind, x, positions, *kv[layer])
        return x[-1]

    def step(self, sequence, tokens):
        def filled(fill, *shape, **group):
            tensor = torch.empty(shape, dtype=torch.int32)
            fill(tensor, **group)
            return tensor.to(x.device)

        x = self.embeddings[tokens]
        with self.cache.prepare([(sequence, len(tokens))]) as step:
            positions = filled(step.fill_positions, len(tokens))
            for layer, kind in enumerate(KINDS):
                step.wait_layer(layer)
                for group, own in self.model.places_of(layer):
                    planes = self.pools[group].layer(own)
                    if kind == "recurrent":
                        source, target = torch.empty(2, 1, dtype=torch.int32)
                        step.fill_states(source, target, group=group)
                        states = planes[0].view(torch.float32).flatten(1)
                        x, states[int(target)] = recur(x, states[int(source)] if source >= 0 else 0)
                        continue
                    if layer not in self.model.shared_layers:
                        slots = filled(step.fill_slots, len(tokens), group=group)
                        for plane, rows in zip(planes, x @ self.weights[layer], strict=True):
                            plane.view(-1, WIDTH)[slots] = rows
                    table = filled(step.fill_page_tables, 1, step.max_pages, group=group)[0]
                    x = attend(kind, x, positions, *(p[table].view(-1, WIDTH) for p in planes))
            step.commit()
        return x[-1]

    def prefill(self, tokens):
        sequence = self.cache.begin(self.cache.start_prefetch(tokens).take())
        while count := min(sequence.next_step_tokens, 16):
            logits = self.step(sequence, tokens[sequence.computed_tokens :][:count])
        torch.testing.assert_close(logits, self.uncached(tokens))
        return sequence


def test_logits_after_a_hit_from_each_tier_are_those_without_a_cache(device, tmp_path):
    engine = Engine(device, store=f"file://{tmp_path}?size=16MiB")
    prompt = list(range(43))
    engine.prefill(prompt).close()
    for tier, cleared in (("device", []), ("host", ["device"]), ("storage", ["device", "host"])):
        engine.cache.drain()
        for name in cleared:
            engine.cache.clear(name)
        with engine.prefill(prompt) as sequence:
            assert getattr(sequence.hit, f"{tier}_tokens") == sequence.cached_tokens == 40


def test_logits_after_suspending_within_a_page_are_those_without(device):
    engine = Engine(device, max_events=1000)
    tokens = list(range(29))
    with engine.prefill(tokens) as sequence:
        for token in range(50, 56):
            sequence.suspend()
            assert sequence.suspended
            assert sequence.pages_in(1) == []
            engine.cache.clear("device")
            engine.cache.append([sequence], [token])
            before = [engine.cache.available_pages_in(group) for group in range(4)]
            needed = engine.cache.pages_needed([(sequence, 1)])
            with engine.cache.prepare([(sequence, 1)]) as step:
                offsets = torch.empty(2, dtype=torch.int32)
                step.fill_query_offsets(offsets)
                assert offsets.tolist() == [0, 1]
                assert needed == [before[g] - engine.cache.available_pages_in(g) for g in range(4)]
            tokens.append(token)
            torch.testing.assert_close(engine.step(sequence, [token]), engine.uncached(tokens))
            assert not sequence.suspended
    keys = kvtier.PageHasher(kvtier.ModelIdentity(model="toy"), engine.model).keys(tokens)
    on_host = [e for e in engine.cache.take_events().events if e.tier == "host" and e.group == 2]
    # The prompt's end, and the last boundary before a suspension.
    assert [event.key for event in on_host] == [keys[6], keys[7]]
    assert engine.cache.stats().groups[2].host.cached_pages == 2


def test_a_queued_request_catches_up_with_a_running_one():
    engine = Engine("cpu")
    first, second = [*range(22), 70, 71, 72, 73], [*range(22), 80]
    with engine.cache.begin(engine.cache.match(first)) as sequence:
        queued = engine.cache.match(second)
        assert queued.catch_up() == sequence.next_step_tokens == 20
        engine.step(sequence, first[:20])
        assert (queued.catch_up(), queued.cached_tokens) == (0, 20)


def test_bad_groups_and_pools_are_refused_by_name():
    model = make_model()
    geometry = model.groups[0].geometry
    assert kvtier.ModelGeometry(model.groups, shared_layers={4: 1}, layers=6) == model
    for words, call in {
        "kind": lambda: kvtier.ModelGeometry([kvtier.LayerGroup(geometry=geometry, kind="swa")]),
        "LayerGroup": lambda: kvtier.ModelGeometry([geometry]),
        "KvGeometry": lambda: kvtier.ModelGeometry([kvtier.LayerGroup(geometry=model)]),
        "shared_layers": lambda: kvtier.ModelGeometry(model.groups, shared_layers=[4, 1]),
        "at least": lambda: model.split(device_bytes=100),
        r"pools\[0\]": lambda: kvtier.KvCache(model, [geometry]),
        "model has 4": lambda: kvtier.KvCache(model, []),
        "group is 4": lambda: Engine("cpu").cache.available_pages_in(4),
        r"sequences\[0\]": lambda: Engine("cpu").cache.append([1], [1]),
    }.items():
        with pytest.raises(kvtier.InvalidArgumentError, match=words):
            call()


def test_kv_that_depends_on_the_next_token_is_right_under_ids_shifted_by_one():
    geometry = kvtier.KvGeometry.mha(
        layers=1, kv_heads=1, head_dim=1, dtype="float32", page_size=PAGE
    )
    pool = kvtier.DevicePool(geometry, device="cpu", pages=32)
    cache = kvtier.KvCache(pool, kvtier.HostPool(pool, pages=32))
    draft = pool.layer(0)[0]

    def serve(prompt, sampled):
        tokens = torch.tensor([*prompt, sampled], dtype=torch.float32)
        right = 100 * tokens[:-1] + tokens[1:]
        scope = kvtier.RequestScope(salt=f"eagle {prompt[0]}")
        with cache.begin(cache.match(prompt[1:], scope=scope)) as sequence:
            start = sequence.cached_tokens
            with cache.prepare([(sequence, len(prompt) - start)]) as step:
                slots = torch.empty(step.tokens, dtype=torch.int64)
                step.fill_slots(slots)
                step.wait()
                draft.view(-1)[slots] = right[start:]
                step.commit()
            sequence.append([sampled])
            assert draft[sequence.pages].flatten()[: len(prompt)].equal(right)
        return start

    prompt = list(range(12))
    assert serve(prompt, 50) == 0
    assert serve([*prompt, 50, 51], 52) == 12
    assert serve([*prompt, 60, 61], 62) == 8
    assert serve([*prompt[:8], 70, 71, 72], 73) == 4
    assert serve([99, *prompt[1:]], 50) == 0
