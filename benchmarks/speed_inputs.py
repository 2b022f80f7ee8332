"""The generated inputs of `speed.py`. Each function writes so many items to a file, and returns its name."""

import functools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data

_FRAGMENTS = "C", "CC", "CO", "CN", "C(=O)", "C(C)", "C(F)", "c1ccc(cc1)", "C1CCN(CC1)"


@functools.cache
def _words() -> list[str]:
    return [word for document in data.python_documents() for word in document.split()]


def _passages(count: int) -> list[str]:
    """Return runs of words from Python's reference. As with messages, most are short and a few are long."""
    rng, words = np.random.default_rng(count), _words()
    lengths = rng.lognormal(2.4, 0.5, count).clip(3, 40).astype(int)
    starts = rng.integers(len(words) - 40, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths)]


def _lines(name: str, lines: Iterable[str]) -> str:
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def _records(name: str, records: Iterable[dict[str, Any]]) -> str:
    return _lines(name, map(json.dumps, records))


def messages(count: int) -> str:
    return _lines("messages.txt", _passages(count))


def documents(count: int) -> str:
    return _lines("documents.txt", (f"{text}\n" for text in _passages(count)))


def labelled_texts(count: int) -> str:
    return _records("texts.jsonl", ({"text": x, "label": f"c{len(x) % 8}"} for x in _passages(count)))


def label_sets(count: int) -> str:
    rows = ({"text": x, "labels": sorted(set(x) & set("bgkvwy"))} for x in _passages(count))
    return _records("sets.jsonl", rows)


def tagged_sentences(count: int) -> str:
    sentences = (text.split() for text in _passages(count))
    rows = ({"tokens": x, "tags": ["B-NAME" if word.istitle() else "O" for word in x]} for x in sentences)
    return _records("tagged.jsonl", rows)


def questions(count: int) -> str:
    paragraphs = []
    for number, text in enumerate(_passages(count)):
        first, second, *_ = text.split()
        answer = {"text": second, "answer_start": len(first) + 1}
        question = {"id": str(number), "question": f"What follows {first}?", "answers": [answer]}
        paragraphs.append({"context": text, "qas": [question]})
    return _records("questions.json", [{"data": [{"title": "Python", "paragraphs": paragraphs}]}])


def text_pairs(count: int) -> str:
    rows = ({"anchor": x, "positive": " ".join(reversed(x.split()))} for x in _passages(count))
    return _records("pairs.jsonl", rows)


def conversations(count: int) -> str:
    texts = _passages(2 * count)
    return _records("chats.jsonl", ({"prompt": a, "response": b} for a, b in zip(texts, texts[count:])))


def graph(nodes: int) -> str:
    made = data.community_graph(nodes, seed=1)
    np.savez("graph.npz", x=made.nodes, senders=made.senders, receivers=made.receivers, y=made.labels)
    return "graph.npz"


def events(count: int) -> str:
    made = data.message_stream(count // 30, count, seed=1)
    rows = (f"{a},{b},{time:.0f}" for a, b, time in zip(made.senders, made.receivers, made.times))
    return _lines("events.csv", ["source,target,time", *rows])


def triples(count: int) -> str:
    rows = np.random.default_rng(0).integers((count // 10, 12, count // 10), size=(count, 3))
    return _lines("triples.csv", ["head,relation,tail", *(f"e{h},r{r},e{t}" for h, r, t in rows)])


def molecules(count: int) -> str:
    rng = random.Random(0)
    chains = ("".join(rng.choices(_FRAGMENTS, k=rng.randint(3, 9))) for _ in range(count))
    return _lines("molecules.csv", ["smiles,target", *(f"{x},{len(x) + rng.random():.3f}" for x in chains)])


def vision_transformer(layers: int) -> str:
    """Write the configuration of an architecture that is not built in, and so goes through PyTorch."""
    Path("vit").mkdir()
    settings = {"model_type": "vit", "architectures": ["ViTModel"], "num_hidden_layers": layers}
    _records(
        "vit/config.json",
        [settings | {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}],
    )
    return "vit"


def onnx_perceptron(layers: int) -> str:
    import onnx.parser

    weights = [onnx.numpy_helper.from_array(np.eye(128, dtype="f"), f"w{i}") for i in range(layers)]
    nodes = " ".join(f"y{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(y{i})" for i in range(layers))
    signature = f"perceptron (float[rows, 128] x0) => (float[rows, 128] x{layers})"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {signature} {{ {nodes} }}')
    model.graph.initializer.extend(weights)
    onnx.save(model, "perceptron.onnx")
    return "perceptron.onnx"
