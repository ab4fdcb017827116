"""A continuous-batching engine on KvCache, for Hugging Face models with full attention.

It prefills in chunks, computes a common prefix once, and preempts when the pages run out.
"""

import argparse
from dataclasses import dataclass, field

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kvtier
from kvtier.cache_ops import reshape_and_cache_flash


@dataclass
class Request:
    prompt: list[int]
    reply: list[int] = field(default_factory=list)
    sequence: kvtier.Sequence | None = None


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
        k, v = (plane[pages].flatten(0, 1)[:length].transpose(0, 1) for plane in (keys, values))
        visible = torch.arange(length, device=query.device) <= positions[start:end, None]
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(
            attend(query[0, :, start:end], k, v, visible, scale=scaling, enable_gqa=True)
        )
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
        requests = [Request(prompt) for prompt in prompts]
        waiting, running = list(requests), []
        while waiting or running:
            while waiting and len(running) < self.max_rows and self.admit(waiting[0], running):
                running.append(waiting.pop(0))
            self.step(running)
            for request in [r for r in running if len(r.reply) == max_tokens or eos in r.reply]:
                running.remove(request)
                request.sequence.close()  # its pages stay cached
        return [request.reply for request in requests]

    def admit(self, request: Request, running: list[Request]) -> bool:
        if any(other.sequence.suspended for other in running):
            return False
        with self.cache.match(request.prompt) as prefix:
            if prefix.catch_up() > 0:  # a running request is about to compute more of this prompt
                return False
            request.sequence = self.cache.begin(prefix)
        return True

    def step(self, running: list[Request]) -> None:
        batch = [(r.sequence, min(r.sequence.next_step_tokens, self.chunk)) for r in running]
        while len(batch) > 1 and self.cache.pages_needed(batch)[0] > self.cache.available_pages:
            youngest, _ = batch.pop()
            youngest.suspend()  # to the host, until a step names it again
        tokens = []
        for request, (sequence, count) in zip(running, batch, strict=False):
            tokens += (request.prompt + request.reply)[sequence.computed_tokens :][:count]
        with self.cache.prepare(batch) as step:
            sampled = self.forward(step, tokens).argmax(-1).tolist()
            step.commit()
        for request, token in zip(running, sampled, strict=False):
            if request.sequence.next_step_tokens == 0:
                request.reply.append(token)
                request.sequence.append([token])

    @torch.no_grad()
    def forward(self, step: kvtier.Step, tokens: list[int]) -> torch.Tensor:
        """The logits after each row's last token."""
        slots, positions = torch.empty(2, step.tokens, dtype=torch.int64)
        offsets, lengths = torch.empty(2, step.rows + 1, dtype=torch.int32)
        tables = torch.empty(step.rows, step.max_pages, dtype=torch.int32)
        step.fill_slots(slots)
        step.fill_positions(positions)
        step.fill_query_offsets(offsets)
        step.fill_lengths(lengths)
        step.fill_page_tables(tables)
        on_host = (torch.tensor([tokens]), slots, positions, tables, offsets[1:] - 1)
        ids, slots, positions, tables, last = (t.to(self.model.device) for t in on_host)
        rows = zip(offsets.tolist(), offsets[1:].tolist(), lengths.tolist(), tables, strict=False)
        inputs = {"position_ids": positions[None], "logits_to_keep": last, "use_cache": False}
        paged = (step, self.pool, slots, positions, list(rows))
        return self.model(ids, **inputs, paged=paged).logits[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--pages", type=int, default=64, help="on the device, of 16 tokens each")
    parser.add_argument("--tokens", type=int, default=24, help="the most in a reply")
    flags = parser.parse_args()
    if flags.tokens < 1:
        parser.error("--tokens must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype="float32").to(flags.device)

    known = {"Egypt": "its pyramids", "Cuba": "its music", "Nepal": "its mountains", "Mali": "gold"}
    common = "".join(f"Q: What is {c} known for?\nA: For {fame}.\n" for c, fame in known.items())
    countries = ["France", "Japan", "Peru", "New Zealand", "Kenya", "Italy", "Canada", "India"]
    prompts = [tokenizer.encode(f"{common}Q: What is {c} known for?\nA:") for c in countries]
    eos = tokenizer.eos_token_id
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": eos}
    expected = [
        model.generate(ids, max_new_tokens=flags.tokens, **greedy)[0, ids.shape[1] :].tolist()
        for ids in (torch.tensor([prompt], device=model.device) for prompt in prompts)
    ]
    engine = Engine(model, flags.pages)
    replies = engine.generate(prompts, flags.tokens, eos)
    for country, reply in zip(countries, replies, strict=True):
        print(f"{country}: {tokenizer.decode(reply, skip_special_tokens=True)!r}")
    stats = engine.cache.stats()
    print(f"{stats.device.hit_tokens} of {stats.input_tokens} prompt tokens were hits")
    if replies != expected:
        raise SystemExit("The tokens differ from generate()'s.")
    print("The tokens equal generate()'s.")


if __name__ == "__main__":
    main()
