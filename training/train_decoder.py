"""Pretraining of a small Llama whose tensors are cut over four virtual IPUs. Copy it and change it.

python training/train_decoder.py [TEXT_FILE] [--steps N]
"""

import argparse

import jax
import numpy as np
import optax
from tqdm import trange

import ipujax
from ipujax import data, models

LENGTH, BATCH_SIZE = 64, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", help="by default, the Python language reference")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

documents = data.read_documents(args.text)["train"] if args.text else data.python_documents()
tokenizer = data.WordPiece.build(documents)
stream = np.concatenate([[*ids, tokenizer.sep_id] for ids in tokenizer.encode(documents)], dtype="int32")
sizes = dict(layers=2, hidden=128, heads=4, intermediate=512, vocab_size=len(tokenizer))
model = models.Decoder(models.DecoderConfig.preset("llama-7b", **sizes))
rng = np.random.default_rng(0)


def next_batch() -> dict:
    starts = rng.integers(len(stream) - LENGTH, size=(BATCH_SIZE, 1))
    places = starts + np.arange(LENGTH)
    return {"tokens": stream[places], "labels": stream[places + 1]}


def loss_fn(params: dict, micro_batch: dict) -> jax.Array:
    logits = model.apply({"params": params}, {"tokens": micro_batch["tokens"]})
    return optax.softmax_cross_entropy_with_integer_labels(logits, micro_batch["labels"]).mean()


step = ipujax.train_step(
    loss_fn,
    optax.adamw(optax.linear_schedule(3e-3, 0, args.steps)),
    system="bow-pod4",
    shards=4,  # the planner chooses the axis of each cut, and adds the collectives
    micro_batches=2,
)

params = jax.jit(model.init)(jax.random.key(0), next_batch())["params"]
opt_state = step.init(params)
for _ in (bar := trange(args.steps)):
    params, opt_state, loss = step(params, opt_state, next_batch())
    bar.set_postfix_str(f"loss {loss:.3f}")

print(step.report(params, opt_state, next_batch()))
print(f"loss {loss:.3f}")
