"""SGLang's server on the CPU with the linker. Every reply is held against transformers'."""

import json
import os
import signal

from sglang_server import PROMPT_TOKENS, check_reply, make_model, make_prompts, serve

from host_client import eventually

HIT = PROMPT_TOKENS - 1


def linked(folder, *flags, variables=(), **options):
    config = {
        "linker": "KvtierLinker",
        "linker_module_path": "kvtier.engines.sglang",
        "linker_extra_config": options,
    }
    words = [
        "--enable-unified-cache-external-linker",
        *("--unified-cache-external-linker-backend", "dynamic"),
        *("--unified-cache-external-linker-config", json.dumps(config)),
    ]
    return serve(folder, [*words, *flags], KVTIER_SGLANG="0", **dict(variables))


def loaded(server, model, prompts):
    """The tokens of each prompt that came through the linker."""
    tokens = []
    for prompt in prompts:
        reply = server.complete(prompt)
        check_reply(model, prompt, reply)
        tokens.append((reply["cached_tokens_details"] or {}).get("storage", 0))
    return tokens


def is_idle(machine):
    status = machine.status()
    return status["pools"][0]["held_pages"] == 0


def test_two_engines_share_a_server_and_outlive_it(tmp_path, machine):
    model, prompts = make_model(tmp_path / "model"), make_prompts(10)
    prompts, later = prompts[:5], prompts[5:]
    other_model = make_model(tmp_path / "other")
    flags = ("--store", machine.disk(size="64MiB"))
    host = machine.serve(*flags, size="16MiB")

    with linked(tmp_path, "--page-size", "16", server=machine.socket) as first:
        assert loaded(first, model, prompts) == [0] * 5
        assert loaded(first, model, prompts) == [HIT] * 5

        with linked(tmp_path, "--page-size", "16", server=machine.socket) as second:
            assert loaded(second, model, prompts) == [HIT] * 5

            # New weights, with no flush by which the linker could have known.
            second.post("/update_weights_from_disk", model_path="other", flush_cache=False)
            assert loaded(second, other_model, prompts[:2] + later) == [0] * 7
            assert loaded(second, other_model, later) == [HIT] * 5
        assert loaded(first, model, later) == [0] * 5

        # From disk, through a server that has nothing in memory.
        eventually(lambda: is_idle(machine))
        assert host.end(signal.SIGTERM) == 0
        assert loaded(first, model, prompts) == [0] * 5
        host = machine.serve(*flags, size="16MiB")
        eventually(lambda: machine.status()["engines"])
        assert loaded(first, model, later) == [HIT] * 5
        assert machine.pool()["fetched_pages"] == 5 * HIT // 16

        first.post("/flush_cache?timeout=60")
        assert loaded(first, model, later) == [0] * 5
        assert loaded(first, model, later) == [HIT] * 5
        eventually(lambda: is_idle(machine))

        host.end()
        assert loaded(first, model, later) == [0] * 5


def test_an_engine_finds_its_store_after_a_restart(tmp_path, machine):
    """With SGLang's pages of one token, a private server, chunked prompts and retractions."""
    model, prompts = make_model(tmp_path / "model"), make_prompts(5)
    options = {"cpu_bytes_to_use": "16MiB", "store": machine.disk(size="64MiB")}
    options["variables"] = {"SGLANG_TEST_RETRACT": "1"}
    with linked(tmp_path, "--chunked-prefill-size", "64", **options) as server:
        assert loaded(server, model, prompts) == [0] * 5
        assert loaded(server, model, prompts) == [HIT] * 5

    with linked(tmp_path, **options) as server:
        assert loaded(server, model, prompts) == [HIT] * 5
        replies = server.generate(prompts, new_tokens=24)
        assert sum(reply["num_retractions"] for reply in replies) > 0
        for prompt, reply in zip(prompts, replies, strict=True):
            check_reply(model, prompt, reply)


def test_write_back_keeps_what_the_device_evicts(tmp_path, machine):
    model, prompts = make_model(tmp_path / "model"), make_prompts(5)
    machine.serve(size="16MiB")
    flags = ("--hicache-write-policy", "write_back", "--chunked-prefill-size", "64")
    variables = {"SGLANG_TEST_RETRACT": "1"}
    with linked(tmp_path, *flags, variables=variables, server=machine.socket) as server:
        assert loaded(server, model, prompts[:2]) == [0] * 2
        assert machine.pool()["free_pages"] == machine.pool()["pages"]
        assert loaded(server, model, prompts[2:]) == [0] * 3
        assert loaded(server, model, prompts) == [HIT] * 5
        replies = server.generate(prompts, new_tokens=24)
        assert sum(reply["num_retractions"] for reply in replies) > 0
        for prompt, reply in zip(prompts, replies, strict=True):
            check_reply(model, prompt, reply)
        eventually(lambda: is_idle(machine))


def test_packed_pages_give_the_reply_of_a_hit_on_the_device(tmp_path, machine):
    make_model(tmp_path / "model")
    first, *others = make_prompts(4)
    flags = ("--dtype", "bfloat16", "--page-size", "16")
    with linked(tmp_path, *flags, cpu_bytes_to_use="16MiB", packed_pages=True) as server:
        *_, on_device = (server.complete(first) for _ in range(2))
        for prompt in others:
            server.complete(prompt)
        reply = server.complete(first)
        assert reply["cached_tokens_details"]["storage"] == HIT
        assert reply["output_token_logprobs"] == on_device["output_token_logprobs"]
        # Six planes of 2 KiB, each with two headers and a mark.
        assert f"kv ({6 * (2048 + 40)} bytes a page)" in server.log()


def test_two_ranks(tmp_path, machine):
    model, prompts = make_model(tmp_path / "model"), make_prompts(5)
    host = machine.serve("--store", machine.disk(size="64MiB"), size="16MiB")
    cores = sorted(os.sched_getaffinity(0))
    variables = {
        "SGLANG_CPU_OMP_THREADS_BIND": f"{cores[0]}|{cores[-1]}",
        # SGLang uses Gloo only where it finds no NCCL.
        "SGLANG_NCCL_SO_PATH": str(tmp_path / "none"),
    }
    flags = ("--page-size", "16", "--tp-size", "2")
    with linked(tmp_path, *flags, variables=variables, server=machine.socket) as server:
        assert loaded(server, model, prompts) == [0] * 5
        assert loaded(server, model, prompts) == [HIT] * 5
        eventually(lambda: machine.pool()["stored_pages"] == 2 * 5 * HIT // 16)
        machine.clear()
        assert loaded(server, model, prompts) == [HIT] * 5
        assert machine.pool()["fetched_pages"] == 2 * 5 * HIT // 16
        host.end()
        assert loaded(server, model, prompts) == [0] * 5
