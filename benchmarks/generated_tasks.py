"""BERT-Tiny on two generated tasks that need context: `python benchmarks/generated_tasks.py`.

Each is also trained without what it needs: the pairs with one half, and the names on their own.
No test example is among the training ones.
"""

import json
import random
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ipujax.train import RunConfig, train

TOPICS = [
    ["dog", "horse", "rabbit", "tiger", "monkey", "sheep"],
    ["bread", "cheese", "rice", "soup", "cake", "butter"],
    ["truck", "train", "ship", "bus", "plane", "bicycle"],
    ["piano", "violin", "guitar", "flute", "drum", "trumpet"],
]
OPENINGS = ["I saw the", "we like that", "here is a", "she drew my", "they want one", "look at this"]
LEADS = {"LOC": ["flew to", "lives in"], "PER": ["spoke with", "married"], "ORG": ["works for", "bought"]}
SYLLABLES = ["ka", "lo", "mir", "zen", "tu", "bra", "vos", "ni"]


def pair(rng: random.Random) -> dict:
    """Draw two texts, labelled by whether they share a topic. Neither alone tells the label."""
    is_same = rng.random() < 0.5
    topics = [rng.choice(TOPICS)] * 2 if is_same else rng.sample(TOPICS, 2)
    first, second = (f"{rng.choice(OPENINGS)} {rng.choice(topic)}" for topic in topics)
    return {"sentence1": first, "sentence2": second, "label": "same" if is_same else "other"}


def sentence(rng: random.Random) -> dict:
    """Draw a tagged sentence. All kinds of entity share their names, so only the context gives the kind."""
    words, tags = [rng.choice(["she", "he"])], ["O"]
    for clause in range(2):
        kind = rng.choice(list(LEADS))
        lead = ["and"] * clause + rng.choice(LEADS[kind]).split()
        name = ["".join(rng.sample(SYLLABLES, 2)) for _ in range(rng.randint(1, 2))]
        words += lead + name
        tags += ["O"] * len(lead) + [f"B-{kind}"] + [f"I-{kind}"] * (len(name) - 1)
    return {"tokens": words, "tags": tags}


def names_alone(rng: random.Random) -> dict:
    """Draw a tagged sentence, and put one word in place of all that leads to a name."""
    words, tags = [], []
    for word, tag in zip(*sentence(rng).values()):
        if tag.startswith("B-"):
            words.append("the")
            tags.append("O")
        if tag != "O":
            words.append(word)
            tags.append(tag)
    return {"tokens": words, "tags": tags}


def run(title: str, draw: Callable, **keys: Any) -> None:
    rng = random.Random(0)
    distinct = list(map(json.loads, dict.fromkeys(json.dumps(draw(rng)) for _ in range(5000))))
    with tempfile.TemporaryDirectory() as folder:
        for split, records in {"test": distinct[:400], "train": distinct[400:]}.items():
            Path(folder, f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
        config = RunConfig(pretrained="google/bert_uncased_L-2_H-128_A-2", data=folder, **keys)
        metrics = train(config, Path(folder, "run"), progress=False).metrics
    scores = {name: round(metrics[name], 3) for name in ("test_accuracy", "test_f1") if name in metrics}
    print(title, scores, flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*pair_column")
    run("pairs", pair, steps=300)
    run("tagging", sentence, steps=1000)
    run("one half", pair, text_column="sentence2", pairs=False, steps=300)
    run("names alone", names_alone, steps=1000)
