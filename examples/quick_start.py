from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtier import open_disk_store
from kvtier.transformers import PrefixCache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

chat = []
with PrefixCache(model, store=open_disk_store("kv-store", bytes=1 << 30)) as cache:
    for question in ("What is the capital of France?", "And of Italy?"):
        chat.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        print(cache.restore(prompt.input_ids).get_seq_length(), "cached tokens")
        output = cache.generate(**prompt, max_new_tokens=16)
        reply = tokenizer.decode(output[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": reply})
        print(reply)
