"""Answer a question with a chat model that was exported with no cache.

    python examples/generate_text.py "Why is the sea salty?"

The first run downloads, exports and compiles the model, which takes minutes.
"""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import ortkv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="Why is the sea salty?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--bundle", type=Path, help="default: the model's name, with .bundle")
parser.add_argument("--tokens", type=int, default=60)
args = parser.parse_args()

bundle = args.bundle or Path(f"{Path(args.model).name}.bundle")
if not bundle.exists():
    ortkv.optimize(f"hf:{args.model}").save(bundle)
session = ortkv.Session(bundle)

tokenizer, prompt = AutoTokenizer.from_pretrained(args.model), args.question
if tokenizer.chat_template:
    chat = [{"role": "user", "content": prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
new = tokenizer(prompt, return_tensors="np", add_special_tokens=not tokenizer.chat_template)
new, answer = new.input_ids, []

cache = session.prime()
while len(answer) < args.tokens and tokenizer.eos_token_id not in answer:
    # The first step takes the whole prompt, and each later one the token just chosen.
    feeds = {"input_ids": new, "attention_mask": np.ones_like(new)}
    new = session.step(cache, feeds, last=True)["logits"].argmax(-1)
    answer.append(new.item())

print(tokenizer.decode(answer, skip_special_tokens=True))
print(f"The cache holds {cache.length} tokens in {cache.nbytes / 1e6:.1f} MB.")
