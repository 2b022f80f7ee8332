"""What a checkpoint's head was trained for, and which of its outputs still mean the same on other data."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ipujax.data.hub import model_file
from ipujax.data.tables.records import read_json_object
from ipujax.reading import DataError, PathLike

#: The end of a class's name in `transformers`, for each task.
ARCHITECTURES = {
    "mlm": "ForMaskedLM",
    "classification": "ForSequenceClassification",
    "multilabel": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}
# The parameter that tells each head from the others, and the tasks that it serves.
_HEADS = {
    "vocab_bias": ("mlm",),
    "classifier": ("classification", "multilabel", "regression"),
    "tagger": ("tagging",),
    "span": ("span",),
}
_CLASS_HEADS = ("classifier", "tagger")
MULTILABEL_PROBLEM = "multi_label_classification"  #: the `problem_type` that gives each output a sigmoid


class Head(NamedTuple):
    """A checkpoint's head, as its `config.json` describes it."""

    #: `mlm`, `classification`, `multilabel`, `regression`, `tagging` or `span`; None for any other, or none
    task: str | None
    #: the names of a classifier's or a tagger's outputs, in order
    classes: tuple[str, ...] = ()
    #: what the checkpoint is, for messages
    description: str = ""

    @property
    def is_for_pretraining(self) -> bool:
        """Whether the checkpoint has no head that was trained on labels."""
        return self.task in ("mlm", None) and not self.classes

    def outputs_for(self, classes: Sequence[str]) -> list[int | None]:
        """Return, for each of `classes`, the output of this head that means the same, or None.

        Names match in any case, and `LABEL_3`, which `transformers` gives an unnamed output, matches `3`.
        """
        if self.task == "regression":
            return [0] if len(classes) == 1 else [None] * len(classes)
        exact = {name: output for output, name in enumerate(self.classes)}
        loose = {_plain(name): output for name, output in exact.items() if name not in classes}
        return [exact.get(name, loose.get(_plain(name))) for name in classes]

    def usable(self, path: str, stored: np.ndarray | None, fresh: Any, classes: Sequence[str]) -> Any:
        """Return the new value for a head's parameter `fresh`, or None if `stored` is of no use to it."""
        part = path.partition("/")[0]
        if stored is None or part not in (*_CLASS_HEADS, "span"):
            return stored
        if (self.classes or self.task == "span") and self.task not in _HEADS[part]:
            return None  # PyTorch may call any of the three "classifier"
        if part == "span":
            return stored
        if not classes:
            return stored if stored.shape == fresh.shape else None
        if len(classes) != fresh.shape[-1]:
            raise ValueError(f"classes has {len(classes)} names, but the head has {fresh.shape[-1]} outputs")
        outputs = self.outputs_for(classes)
        is_new = [output is None for output in outputs]
        if stored.shape[-1] != len(self.classes) or all(is_new):
            return None
        chosen = stored[..., [output or 0 for output in outputs]]
        if not any(is_new):
            return chosen
        if isinstance(fresh, jax.ShapeDtypeStruct):  # which has no values for the new outputs
            return None
        return np.where(is_new, fresh, chosen.astype(fresh.dtype))


def _plain(name: str) -> str:
    return re.sub(r"^label_(?=\d+$)", "", name.casefold())


def load_head(name_or_path: PathLike) -> Head:
    """Return the head of a Hugging Face model or folder. No weights are fetched."""
    path = model_file(name_or_path, "config.json")
    stored = read_json_object(path)
    # The first BERTs name no architecture, and have the heads of pretraining.
    architectures = stored.get("architectures") or ["BertForPreTraining"]
    if not isinstance(architectures, list):
        raise DataError(path, f"architectures must be a list of names, not {architectures!r}")
    architecture = str(architectures[0])
    ending = architecture.replace("ForPreTraining", "ForMaskedLM")
    task = next((task for task, name in ARCHITECTURES.items() if ending.endswith(name)), None)
    if task not in ("classification", "tagging"):
        return Head(task, (), architecture)

    classes = _classes(path, stored)
    problem = stored.get("problem_type")
    if task == "classification" and problem == MULTILABEL_PROBLEM:
        return Head("multilabel", classes, architecture)
    if task == "classification" and len(classes) == 1:
        return Head("regression", classes, architecture)
    if problem in (MULTILABEL_PROBLEM, "regression"):
        return Head(None, classes, f"{architecture} for {problem} with {len(classes)} outputs")
    return Head(task, classes, architecture)


def _classes(path: PathLike, stored: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of a head's outputs. As in `transformers`, there are two unless it says otherwise."""
    count = stored.get("num_labels")
    if count is not None and not (isinstance(count, int) and count > 0):
        raise DataError(path, f"num_labels must be a positive integer, not {count!r}")
    names = stored.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count or 2)}
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise DataError(path, "id2label must name the outputs 0, 1, 2 and so on")
    if count not in (None, len(names)):
        raise DataError(path, f"num_labels is {count}, but id2label has {len(names)} names")
    return tuple(str(names[str(output)]) for output in range(len(names)))


def head_settings(class_name: str, params: Mapping[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    """Return the settings from which `load_head` describes the head that these parameters have."""
    if "embeddings" in params:
        return {"architectures": [f"{class_name}Model"]}
    part = next((part for part in _HEADS if part in params), None)
    if part is None:
        raise ValueError(f"params must be the 'params' of a BERT model, but its keys are {sorted(params)}")
    settings: dict[str, Any] = {"architectures": [class_name + ARCHITECTURES[_HEADS[part][0]]]}
    if part in _CLASS_HEADS:
        (count,) = params[part]["bias"].shape
        names = list(classes) or [f"LABEL_{i}" for i in range(count)]
        if len(names) != count:
            raise ValueError(f"classes has {len(names)} names, but the {part} has {count} outputs")
        settings["id2label"] = dict(enumerate(names))
        settings["label2id"] = {name: i for i, name in enumerate(names)}
    return settings
