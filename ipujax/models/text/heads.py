"""What a checkpoint's head was trained for, and which of its outputs still mean the same on other data."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ipujax.data.hub import model_file
from ipujax.data.tables.records import read_json_object
from ipujax.reading import DataError, PathLike

#: The end of a class's name in `transformers`, for each task.
ARCHITECTURES = {
    "mlm": "ForMaskedLM",
    "classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}


class Head(NamedTuple):
    """A checkpoint's head, as its `config.json` describes it."""

    #: `mlm`, `classification`, `regression`, `tagging` or `span`; None for any other head, or for none
    task: str | None
    #: the names of a classifier's or a tagger's outputs, in order
    classes: tuple[str, ...] = ()
    #: what the checkpoint is, for messages
    description: str = ""

    def outputs_for(self, classes: Sequence[str]) -> list[int | None]:
        """For each of `classes`, the output of this head that means the same, or None.

        Names match in any case, and `LABEL_3`, which `transformers` gives an unnamed output, matches `3`.
        """
        if self.task == "regression":
            return [0] if len(classes) == 1 else [None] * len(classes)
        exact = {name: output for output, name in enumerate(self.classes)}
        loose = {_plain(name): output for name, output in exact.items() if name not in classes}
        return [exact.get(name, loose.get(_plain(name))) for name in classes]


def _plain(name: str) -> str:
    return re.sub(r"^label_(?=\d+$)", "", name.casefold())


def load_head(name_or_path: PathLike) -> Head:
    """The head of a Hugging Face model or folder. Fetches no weights."""
    path = model_file(name_or_path, "config.json")
    stored = read_json_object(path)
    # The first BERTs name no architecture, and have the heads of pretraining.
    architecture = str(next(iter(stored.get("architectures") or ()), "BertForPreTraining"))
    ending = architecture.replace("ForPreTraining", "ForMaskedLM")
    task = next((task for task, name in ARCHITECTURES.items() if ending.endswith(name)), None)
    if task not in ("classification", "tagging"):
        return Head(task, (), architecture)

    names = stored.get("id2label") or {str(i): f"LABEL_{i}" for i in range(stored.get("num_labels", 2))}
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise DataError(path, "id2label must name the outputs 0, 1, 2 and so on")
    classes = tuple(str(names[str(output)]) for output in range(len(names)))
    if task == "classification" and len(classes) == 1:
        return Head("regression", classes, architecture)
    if (problem := stored.get("problem_type")) in ("multi_label_classification", "regression"):
        return Head(None, classes, f"{architecture} for {problem} with {len(classes)} outputs")
    return Head(task, classes, architecture)
