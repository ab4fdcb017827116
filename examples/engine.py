"""A continuous-batching engine on KvCache, for Hugging Face models with full attention.

It prefills in chunks, computes a common prefix once, and preempts when the pages run out.
"""

import argparse
from itertools import chain

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kvtier
from kvtier.cache_ops import reshape_and_cache_flash


def paged_attention(module, query, key, value, mask, *, scaling, paged, **options):
    """The rows' new tokens lie end to end. A real engine calls a paged kernel here."""
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("this engine has neither capped logits nor attention sinks")
    step, pool, slots, positions, rows = paged
    keys, values = pool.layer(module.layer_idx)
    step.wait_layer(module.layer_idx)
    reshape_and_cache_flash(key[0].transpose(0, 1), value[0].transpose(0, 1), keys, values, slots)
    outputs = []
    for start, end, length, pages in rows:
        q = query[0, :, start:end]
        k, v = (plane[pages].flatten(0, 1)[:length].transpose(0, 1) for plane in (keys, values))
        seen = torch.arange(length, device=q.device) <= positions[start:end, None]
        outputs.append(scaled_dot_product_attention(q, k, v, seen, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1)[None], None


class Engine:
    def __init__(self, model, pages: int, max_rows: int = 8, chunk: int = 128) -> None:
        groups = kvtier.read_model_config(model.config, kv_dtype=model.dtype).groups
        if [group.kind for group in groups] != ["full"]:
            raise NotImplementedError("this engine has only full attention")
        self.pool = kvtier.DevicePool(groups[0].geometry, device=model.device, pages=pages)
        self.cache = kvtier.KvCache(self.pool, kvtier.HostPool(self.pool, ratio=max_rows))
        self.model, self.max_rows, self.chunk = model, max_rows, chunk
        AttentionInterface.register("kvtier_paged", paged_attention)
        model.set_attn_implementation("kvtier_paged")

    def generate(self, prompts: list[list[int]], max_tokens: int, eos: int) -> list[list[int]]:
        replies: list[list[int]] = [[] for _ in prompts]
        waiting, running = list(zip(prompts, replies, strict=True)), {}
        while waiting or running:
            while waiting and len(running) < self.max_rows:
                with self.cache.match(waiting[0][0]) as prefix:
                    # Wait while the pages are short, or another is computing more of this prompt.
                    if any(other.suspended for other in running) or prefix.catch_up() > 0:
                        break
                    running[self.cache.begin(prefix)] = waiting.pop(0)
            self.step(running)
            for sequence, (_, reply) in list(running.items()):
                if len(reply) >= max_tokens or eos in reply:
                    del running[sequence]
                    sequence.close()  # its pages stay cached
        return replies

    def step(self, running: dict[kvtier.Sequence, tuple[list[int], list[int]]]) -> None:
        batch = [(sequence, min(sequence.next_step_tokens, self.chunk)) for sequence in running]
        while len(batch) > 1 and self.cache.pages_needed(batch)[0] > self.cache.available_pages:
            batch.pop()[0].suspend()  # the youngest goes to the host, until a step names it again
        tokens = [t for s, n in batch for t in [*chain(*running[s])][s.computed_tokens :][:n]]
        with self.cache.prepare(batch) as step:
            best = self.forward(step, tokens).argmax(-1).tolist()
            step.commit()
        sampled = {s: t for (s, _), t in zip(batch, best, strict=True) if s.next_step_tokens == 0}
        self.cache.append(sampled.keys(), sampled.values())
        for sequence, token in sampled.items():
            running[sequence][1].append(token)

    @torch.no_grad()
    def forward(self, step: kvtier.Step, tokens: list[int]) -> torch.Tensor:
        """The logits after each row's last token."""
        step.fill_slots(slots := torch.empty(step.tokens, dtype=torch.int64))
        step.fill_positions(positions := torch.empty(step.tokens, dtype=torch.int64))
        step.fill_query_offsets(offsets := torch.empty(step.rows + 1, dtype=torch.int32))
        step.fill_lengths(lengths := torch.empty(step.rows, dtype=torch.int32))
        step.fill_page_tables(tables := torch.empty(step.rows, step.max_pages, dtype=torch.int32))
        on_host = (torch.tensor([tokens]), slots, positions, tables, offsets[1:] - 1)
        ids, slots, positions, tables, last = (t.to(self.model.device) for t in on_host)
        rows = zip(offsets.tolist(), offsets[1:].tolist(), lengths.tolist(), tables, strict=False)
        inputs = {"position_ids": positions[None], "logits_to_keep": last, "use_cache": False}
        paged = (step, self.pool, slots, positions, list(rows))
        return self.model(ids, **inputs, paged=paged).logits[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype="float32").to(flags.device)
    common = "".join(f"Q: What is {n} times {n}?\nA: {n * n}\n" for n in range(2, 7))
    prompts = [tokenizer.encode(f"{common}Q: What is {n} times {n}?\nA:") for n in range(7, 15)]
    eos = tokenizer.eos_token_id
    greedy = {"max_new_tokens": 8, "do_sample": False, "repetition_penalty": 1.0}
    inputs = (torch.tensor([prompt], device=model.device) for prompt in prompts)
    expected = [model.generate(i, eos_token_id=eos, **greedy)[0, i.shape[1] :] for i in inputs]
    engine = Engine(model, pages=64)
    replies = engine.generate(prompts, greedy["max_new_tokens"], eos)
    print(tokenizer.batch_decode(replies), engine.cache.stats().device.hit_tokens, "tokens hit")
    if replies != [reply.tolist() for reply in expected]:
        raise SystemExit("The tokens differ from generate()'s.")
    print("The tokens equal generate()'s.")


if __name__ == "__main__":
    main()
