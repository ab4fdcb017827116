"""SGLang's server on the CPU, restoring evicted prefixes from its host pool through kvtier."""

import pytest
from sglang_server import PROMPT_TOKENS, check_reply, make_model, make_prompts, serve


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--hicache-mem-layout layer_first --page-size 16 --hicache-write-policy write_back",
        "--hicache-mem-layout page_first_direct --hicache-io-backend direct --page-size 16",
    ],
    ids=["page_first", "layer_first", "page_first_direct"],
)
def test_restored_prefixes_give_the_models_own_output(tmp_path, flags):
    model, prompts = make_model(tmp_path / "model"), make_prompts(5)
    with serve(
        tmp_path, f"--enable-hierarchical-cache --hicache-ratio 4 {flags}".split()
    ) as server:
        replies = [server.complete(prompt) for prompt in prompts * 2]

    assert "kvtier moves the KV of MHATokenToKVPoolHost" in server.log()
    for reply in replies[len(prompts) :]:
        assert reply["cached_tokens_details"]["host"] == PROMPT_TOKENS - 1
    for prompt, reply in zip(prompts * 2, replies, strict=True):
        check_reply(model, prompt, reply)
