"""The jobs of `speed.py` as people do them with `transformers`: python speed_peers.py JOB MODEL INPUT...

It prints the seconds that the job took after the imports.
"""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)


def _batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + 32] for start in range(0, len(items), 32))


def _lines(file: str) -> list[str]:
    return Path(file).read_text(encoding="utf-8").splitlines()


@torch.inference_mode()
def predict(name: str, file: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    for texts in _batches(_lines(file)):
        model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.tolist()


@torch.inference_mode()
def embed(name: str, file: str) -> None:
    """Sort the texts by length first, as sentence-transformers does."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    for texts in _batches(sorted(_lines(file), key=len)):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        summed = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        torch.nn.functional.normalize(summed).numpy()


def generate(name: str, prompt: str, new_tokens: str) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=int(new_tokens))
    tokenizer.decode(ids[0])


def train(name: str, file: str) -> None:
    """Train for an epoch on nine tenths of the texts, score the rest, and save the model."""
    rows = list(map(json.loads, _lines(file)))
    classes = sorted({row["label"] for row in rows})
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes)).train()
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(rows: Sequence[Any]) -> torch.Tensor:
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return model(**batch, labels=torch.tensor([classes.index(row["label"]) for row in rows])).loss

    held_out = len(rows) // 10
    for batch in _batches(rows[held_out:]):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.inference_mode():
        sum(map(loss, _batches(rows[:held_out])))
    model.save_pretrained("peer")


def export(folder: str) -> None:
    """Export an image model to ONNX, which is the least that importing it can cost."""
    model = AutoModel.from_config(AutoConfig.from_pretrained(folder)).eval()
    torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), verbose=False)


if __name__ == "__main__":
    job = {job.__name__: job for job in (predict, embed, generate, train, export)}[sys.argv[1]]
    start = time.perf_counter()
    job(*sys.argv[2:])
    print(time.perf_counter() - start)
