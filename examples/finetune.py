"""Fine-tune distilgpt2 on a few sentences, in micro-batches that are weighted by their tokens.

pip install torch transformers && python finetune.py
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from unistep import Model
from unistep.clipping import ClipByGlobalNorm
from unistep.optimizers import AdamW, Group

NAME = "distilbert/distilgpt2"
SENTENCES = [
    "The lighthouse keeper bakes bread.",
    "Her cat is named Turnip.",
    "Every morning the keeper climbs ninety steps and polishes the lamp.",
    "When the fog comes in, Turnip sleeps on the warm brass rail.",
    "Ships wave back.",
    "Nobody minds the gulls.",
]
PADDING = -100  # The label that the network's loss ignores.


def encode(tokenizer, sentences):
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, PADDING)}


def load():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    # Without dropout, micro-batches give exactly the whole batch's update.
    return AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), tokenizer


def main():
    net, tokenizer = load()
    batches = [encode(tokenizer, SENTENCES[start : start + 2]) for start in range(0, len(SENTENCES), 2)]
    no_decay = Group(lambda name, weight: weight.ndim < 2, weight_decay=0.0)
    optimizer = AdamW(lr=1e-4, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1.0), groups=[no_decay])

    # The network computes its own loss, so there is no loss_fn. An epoch's three micro-batches make one update.
    model = Model(net, optimizer=optimizer, accumulate=len(batches))
    history = model.train(10, batches)

    prompt = tokenizer("Her cat is", return_tensors="pt")
    with torch.no_grad():
        tokens = net.generate(**prompt, max_new_tokens=4, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))
    return history


if __name__ == "__main__":
    main()
