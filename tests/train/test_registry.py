"""A task is one object, and the rest of the backend knows it only through the registry."""

import dataclasses

import flax.linen as nn
import numpy as np
import optax
import pytest
from train.samples import SMALL

from ipujax import models
from ipujax.train import RunConfig, estimate, predict, train
from ipujax.train.config import KEYS
from ipujax.train.tasks import registry
from ipujax.train.tasks.datasets import Answerable, Source
from ipujax.train.tasks.task import Task, batch_arrays


class Linear(nn.Module):
    @nn.compact
    def __call__(self, batch, train=False):
        return nn.Dense(1)(batch["x"])[:, 0]


class LinearFamily(models.Family):
    def build(self, config):
        return Linear()


@dataclasses.dataclass(kw_only=True, eq=False)
class Points(Answerable):
    x: np.ndarray

    def rows(self, items, rng):
        x = self.x[items]
        return {"x": x, "labels": np.float32(x[:, 0] > 0), "weights": np.ones(len(x), np.float32)}

    def answers(self, items, rows, outputs):
        return [{"is_right": bool(label)} for label in outputs["label"]]


class Side(Task):
    inputs, name = "points", "side"
    defaults = dict(optimizer="adam", learning_rate=0.5, decay="constant", warmup=0.0, weight_decay=0.0)  # noqa: RUF012

    def batch_shapes(self, config, rows):
        _, floats, _ = batch_arrays(rows)
        return {"x": floats(2), "labels": floats(), "weights": floats()}

    def losses(self, logits, labels):
        return optax.sigmoid_binary_cross_entropy(logits, labels)

    def outputs(self, logits, batch):
        return {"label": logits > 0}

    def read(self, config, names):
        points = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
        return Source(config=config, items=points, splits={"train": np.arange(200)})

    def prepare(self, source, splits, fitted):
        return Points(config=self.resolve(source.config), splits=splits, x=source.items)

    def read_new(self, config, names, source):
        return Points(config=config, splits={"new": np.arange(len(source))}, x=np.float32(source))


def test_a_new_task_is_estimated_trained_and_predicts(tmp_path, monkeypatch):
    registry.all_tasks()
    monkeypatch.setattr(registry, "TASKS", dict(registry.TASKS))
    family = LinearFamily(name="linear", inputs="points", tasks=("side",), presets={"linear": {}})
    monkeypatch.setitem(models.registry.FAMILIES, family.name, family)
    registry.register(Side)
    config = RunConfig(model="linear", **SMALL)
    assert estimate(config).fits
    assert train(config, tmp_path, progress=False).metrics["test_accuracy"] > 0.8
    assert predict(tmp_path, [[2, 0], [-2, 0]]) == [{"is_right": True}, {"is_right": False}]


def test_tasks_name_only_keys_that_exist():
    assert all({*task.keys, *task.defaults} <= set(KEYS) for task in registry.all_tasks())


def test_an_unknown_task_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'tagging'"):
        RunConfig(task="taging")
