"""Masked-LM pretraining of a small BERT, pipelined over two virtual IPUs. Copy it and change it.

python training/train_bert.py [TEXT_FILE] [--steps N]
"""

import argparse

import jax
import numpy as np
import optax
from tqdm import trange

import ipujax
from ipujax import data, models

LENGTH, BATCH_SIZE = 64, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", help="by default, the Python language reference")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

documents = data.read_documents(args.text)["train"] if args.text else data.python_documents()
tokenizer = data.WordPiece.build(documents)
rows = data.pack_sequences(data.split_documents(tokenizer, documents, LENGTH), LENGTH)
model = models.BertMaskedLM(models.BertConfig.preset("tiny", vocab_size=len(tokenizer)))
rng = np.random.default_rng(0)


def next_batch() -> dict:
    chosen = rng.integers(len(rows["tokens"]), size=BATCH_SIZE)
    return data.mask_tokens({name: column[chosen] for name, column in rows.items()}, tokenizer, rng)


def loss_fn(params: dict, micro_batch: dict, key: jax.Array) -> jax.Array:
    logits = model.apply({"params": params}, micro_batch, train=True, rngs={"dropout": key})
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, micro_batch["labels"])
    return (losses * micro_batch["weights"]).sum() / micro_batch["weights"].sum()


step = ipujax.train_step(
    loss_fn,
    optax.adamw(optax.linear_schedule(1e-3, 0, args.steps)),
    system="bow-pod4",
    stages=["layer_1"],  # the second IPU begins here; the tied head returns to the first
    micro_batches=8,
    weight=lambda micro_batch: micro_batch["weights"].sum(),  # micro-batches differ in their masked tokens
)

key = jax.random.key(0)
params = jax.jit(model.init)(key, next_batch())["params"]
opt_state = step.init(params)
for i in (bar := trange(args.steps)):
    params, opt_state, loss = step(params, opt_state, next_batch(), jax.random.fold_in(key, i))
    bar.set_postfix_str(f"loss {loss:.3f}")

print(step.report(params, opt_state, next_batch(), key))
print(f"loss {loss:.3f}")
