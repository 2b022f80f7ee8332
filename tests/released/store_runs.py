"""Store runs with a release: `OLD_PYTHON tests/released/store_runs.py ARCHIVE [RUN ...]`.

The archive holds the generated data, the runs, and `expected.json`, which says what each run held out and
predicted. Paths stay relative. Reports and TensorBoard's logs are left out, being large or naming the host.
"""

import contextlib
import json
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np

import ipujax
from ipujax.train import RunConfig, predict, train

SMALL = {"system": {"base": "bow", "tiles": 8}, "execution": "fused", "holdout": 0.25, "steps": 3}
TEXT = SMALL | {"layers": 1, "hidden": 8, "vocab_size": 64, "batch_size": 4, "learning_rate": 0.05}
GRAPH = SMALL | {"model": "gcn", "layers": 1, "hidden": 4}
PACKS = GRAPH | {"pack_graphs": 2, "batch_size": 2}
IN_BOTH = {
    "mlm": TEXT | {"data": "notes.txt", "sequence_length": 16},
    "classification": TEXT | {"data": "moods.csv"},
    "pairs": TEXT | {"data": "pairs.csv"},
    "span": TEXT | {"data": "questions.json", "sequence_length": 32},
    "node": GRAPH | {"data": "shoppers"},
    "graph": PACKS | {"data": "classes.npz", "folds": 2},
    "graph-regression": PACKS | {"data": "targets.npz"},
}
IN_THE_SECOND = {
    "clm": TEXT | {"model": "decoder", "data": "notes.txt", "sequence_length": 16},
    "text-regression": TEXT | {"data": "scores.csv"},
    "tagging": TEXT | {"data": "tags.jsonl"},
    "sampled-node": GRAPH | {"data": "shoppers", "fanout": (2,), "batch_size": 8},
    "link": GRAPH | {"data": "messages.csv", "task": "link", "fanout": (2,), "batch_size": 8},
}
CORRECTED = {
    "cut": TEXT | {"data": "long.csv"},
    "cp1252": TEXT | {"data": "western.csv"},
    "emails": GRAPH | {"data": "users"},
    "indented": SMALL | {"pretrained": "gpt", "data": "notes.txt", "sequence_length": 32, "batch_size": 4},
}
NEW_INPUT = {
    "mlm": ["the [MASK] is hot"],
    "classification": ["Tea is hot"],
    "text-regression": ["Tea is hot"],
    "tagging": ["Tea is hot"],
    "span": [("what is it", "tea pot rain")],
    "node": "shoppers",
    "sampled-node": "shoppers",
    "graph-regression": "targets.npz",
}
WORDS = ["Tea", "pot", "Rain", "the", "is", "hot", "cold", "Oslo", "very", "old", "new", "cup"]


def write_table(name, header, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def write_texts(rng):
    """They have what today's rules treat otherwise: duplicates, capitals, indentation and a common -1."""

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    Path("notes.txt").write_text("".join(f"{words(9)}\n    {words(4 * (i % 5))}.\n\n" for i in range(16)))
    texts = [words(3) for _ in range(16)] * 2
    write_table("moods.csv", "text,label", [(text, i % 4 - 1) for i, text in enumerate(texts)])
    write_table("scores.csv", "text,label", [(text, round(rng.uniform(1, 90), 2)) for text in texts])
    write_table(
        "pairs.csv", "text,text_pair,label", [(x, words(2), "ab"[i % 2]) for i, x in enumerate(texts)]
    )
    tagged = [{"tokens": x.split(), "tags": rng.choices(["O", "B-LOC"], k=3)} for x in texts]
    Path("tags.jsonl").write_text("".join(json.dumps(record) + "\n" for record in tagged))
    paragraphs = []
    for context in (words(6) for _ in range(8)):
        answers = [{"text": context.split()[0], "answer_start": 0}]
        asked = [{"id": f"{context} {i}", "question": words(2), "answers": answers} for i in range(2)]
        paragraphs.append({"context": context, "qas": asked})
    Path("questions.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))


def write_graphs(rng):
    """They have sparse counts, repeated graphs, and pairs that are linked at several times."""
    bought = np.eye(6, dtype=int)[rng.integers(6, size=24)] * rng.integers(1, 9, (24, 1))
    write_table(
        "shoppers/nodes.csv", "id,a,b,c,d,e,f,label", [(i, *x, "xy"[i % 2]) for i, x in enumerate(bought)]
    )
    write_table("shoppers/edges.csv", "source,target", rng.integers(24, size=(40, 2)))
    ends = rng.integers(14, size=(60, 2))
    write_table(
        "messages.csv", "source,target,time", [(f"u{a}", f"u{b}", i) for i, (a, b) in enumerate(ends)]
    )
    first = 2 * np.arange(16)
    features = np.tile(rng.normal(size=(16, 3)), (2, 1))
    graphs = {
        "features": features,
        "senders": first,
        "receivers": first + 1,
        "node_graph": np.arange(32) // 2,
    }
    np.savez("classes.npz", labels=np.arange(16) % 2, **graphs)
    np.savez("targets.npz", targets=rng.normal(50, 9, (16, 2)), **graphs)


def write_corrected(rng):
    """Write what today's readers read otherwise, and a decoder whose tokens show indentation."""
    import tokenizers

    from ipujax import models

    texts = [" ".join(rng.choices(WORDS, k=3 if i else 40)) for i in range(40)]
    write_table("long.csv", "text,label", [(text, "ab"[i % 2]) for i, text in enumerate(texts)])
    Path("western.csv").write_text(
        "text,label\n" + "".join(f"café {i},{i % 2}\n" for i in range(12)), "cp1252"
    )
    write_table(
        "users/nodes.csv", "id,email,age,label", [(i, f"u{i}@example.com", i, i % 2) for i in range(16)]
    )
    write_table("users/edges.csv", "source,target", [(i, i + 1) for i in range(15)])
    config = models.DecoderConfig(
        vocab_size=257, layers=1, hidden=4, heads=1, intermediate=4, max_positions=32
    )
    params = models.Decoder(config).init(jax.random.key(0), {"tokens": np.zeros((1, 8), np.int32)})["params"]
    models.export_decoder("gpt", config.replace(end_ids=(256,)), params)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({letter: i for i, letter in enumerate(letters)}, [])
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save("gpt/tokenizer.json")


def store(name, keys):
    from ipujax.train.datasets import Dataset  # where the releases have it

    held_out = []

    def partitions(dataset):
        found = own_partitions(dataset)
        held_out.extend(splits["test"].tolist() for splits in found)
        return found

    own_partitions, Dataset.partitions = Dataset.partitions, partitions
    result = train(RunConfig(**keys), name, progress=False)
    Dataset.partitions = own_partitions
    for file in [*Path(name).glob("report.*"), *Path(name).rglob("tensorboard")]:
        shutil.rmtree(file) if file.is_dir() else file.unlink()
    Path(name, "result.json").write_text(json.dumps(result.to_dict() | {"report": None}))
    return {
        "held_out": held_out,
        "predictions": predict(name, NEW_INPUT[name]) if name in NEW_INPUT else None,
    }


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    sys.modules[train.__module__]._with_absolute_paths = lambda config: config
    runs = IN_BOTH | IN_THE_SECOND if hasattr(ipujax.train, "generate") else IN_BOTH
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_texts(random.Random(0))
        write_graphs(np.random.default_rng(0))
        if sys.argv[2:]:
            write_corrected(random.Random(0))
            runs = {name: CORRECTED[name] for name in sys.argv[2:]}
        Path("expected.json").write_text(json.dumps({name: store(name, keys) for name, keys in runs.items()}))
        with tarfile.open(archive, "w:xz") as packed:
            for entry in sorted(Path().iterdir()):
                packed.add(entry, filter=anonymous)
