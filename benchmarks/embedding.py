"""Nearest-neighbour accuracy on Banking77, before and after an embedding trains on pairs of one intent.

Each training text is paired with another of its intent, and the run never sees a label. A test text then gets
the intent of the training text whose embedding is nearest. Banking77 is by Casanueva et al. (2020).

    python benchmarks/embedding.py ../shared/data/banking77 [--validate] [KEY=VALUE ...]
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

from ipujax import data
from ipujax.train import RunConfig, train
from ipujax.train.inference.prediction import Predictor, open_model

TINY = "google/bert_uncased_L-2_H-128_A-2"


def write_pairs(file: Path, texts: np.ndarray, intents: np.ndarray, rng: np.random.Generator) -> None:
    """Pair each text with the next in a shuffle of its intent."""
    with file.open("w", newline="", encoding="utf-8") as opened:
        writer = csv.writer(opened)
        writer.writerow(["anchor", "positive"])
        for intent in np.unique(intents):
            shuffled = rng.permutation(texts[intents == intent])
            writer.writerows(zip(shuffled, np.roll(shuffled, 1)))


def accuracy(model: Predictor, texts: np.ndarray, intents: np.ndarray, is_scored: np.ndarray) -> float:
    """Return the share of the scored texts whose nearest among the others has their intent."""
    vectors = np.array([answer["embedding"] for answer in model.predict(texts.tolist())], np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = (vectors[is_scored] @ vectors[~is_scored].T).argmax(1)
    return float((intents[~is_scored][nearest] == intents[is_scored]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE", help="changes to the run's configuration")
    parser.add_argument("--validate", action="store_true", help="score a tenth of the training texts instead")
    args = parser.parse_intermixed_args()
    rng, splits = np.random.default_rng(0), data.read_examples(args.folder)
    parts = [splits["train"]] if args.validate else [splits["train"], splits["test"]]
    texts = np.array([text for part in parts for text in part.texts], object)
    intents = np.concatenate([part.labels for part in parts])
    is_scored = rng.random(len(texts)) < 0.1 if args.validate else np.arange(len(texts)) >= len(parts[0])

    config = RunConfig(pretrained=TINY, task="embedding", holdout=0)
    config = config.replace(**dict(change.split("=", 1) for change in args.changes))
    untrained = RunConfig(
        pretrained=config.pretrained, task="embedding", pairs=False, execution=config.execution
    )
    before = accuracy(Predictor(untrained, {}, config.need("pretrained")), texts, intents, is_scored)
    print(f"before: {before:.1%}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(Path(folder, "pairs.csv"), texts[~is_scored], intents[~is_scored], rng)
        result = train(config.replace(data=Path(folder, "pairs.csv")), Path(folder, "run"), progress=False)
        after = accuracy(open_model(result.directory), texts, intents, is_scored)
    print(
        f"after {result.metrics['steps']:,} steps: {after:.1%}, a gain of {100 * (after - before):.1f} points"
    )


if __name__ == "__main__":
    main()
