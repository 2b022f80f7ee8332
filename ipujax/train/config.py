"""The run configuration. Each field is a YAML key, a command-line flag and a Python argument of one name.

`None` leaves a choice to the data or to the task's `resolve`, and a run keeps the configuration with those
choices made. This module imports no JAX.
"""

import dataclasses
import itertools
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import ipujax
from ipujax.reading import dump_yaml
from ipujax.schedules import SCHEDULES, registered
from ipujax.train.schema import coerce, read_mapping, refuse_unknown, require_choice, suggest

FORMAT_VERSION = 1
UNFINISHED = "unfinished.yaml"  # in a run's directory, the configuration of a resume that has not ended

Precision = Literal["float32", "float16", "float16-sr", "mixed"]

# Each range is a test and its wording.
_POSITIVE = (lambda x: x > 0, "above 0")
_NOT_NEGATIVE = (lambda x: x >= 0, "at least 0")
_SHARE = (lambda x: 0 <= x < 1, "at least 0 and below 1")
_PROPORTION = (lambda x: 0 < x <= 1, "above 0 and at most 1")
# Far above what any system holds. Beyond them, reading the data or tracing the model would exhaust the host.
_LIMITS = {
    "layers": 2**10,
    "hidden": 2**17,
    "heads": 2**12,
    "vocab_size": 2**24,
    "outputs": 2**24,
    "sequence_length": 2**17,
    "cache_length": 2**20,
    "pack_texts": 2**17,
    "pack_graphs": 2**20,
    "pack_nodes": 2**24,
    "pack_edges": 2**27,
    "negatives": 2**12,
    "table_nodes": 2**30,
    "table_width": 2**17,
    "relations": 2**24,
    "lora_rank": 2**12,
}
_MOST_TREE_NODES = 2**20


def nodes_by_hop(fanout: Sequence[int], roots: int = 1) -> list[int]:
    """Return the number of nodes at each hop of a row's sampled trees, from the roots outwards."""
    return list(itertools.accumulate(fanout, operator.mul, initial=roots))


def system_fields(system: "ipujax.System") -> dict[str, Any]:
    """Return a system as a configuration holds it: the fields in which it differs from a Bow."""
    usual = dataclasses.asdict(ipujax.system("bow"))
    return {"base": "bow"} | {k: v for k, v in dataclasses.asdict(system).items() if v != usual[k]}


def _in(group: str) -> Any:
    def key(meaning: str, default: Any = None, within: tuple[Any, str] = _POSITIVE) -> Any:
        return dataclasses.field(
            default=default, metadata={"group": group, "help": meaning, "within": within}
        )

    return key


_model, _data, _shape, _optimizer, _length, _ipu = map(
    _in, ("model", "data", "graph shapes", "optimizer", "length and batch", "IPU")
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that decides a run. `ipujax train --help` explains each field."""

    model: str = _model(
        "such as bert-base, gpt2, llama-7b, gcn, gat, gin, sage, schnet or complex; `bert` and `decoder` "
        "are tiny, or the pretrained model, and `gnn` suits itself to the task",
        "bert",
    )
    task: str | None = _model(
        "such as mlm, clm, chat, classification, multilabel, regression, tagging, span, embedding, node, "
        "link, triples or graph; by default it follows from the data"
    )
    pretrained: str | None = _model("the Hugging Face name or folder of an encoder or a decoder")
    layers: int | None = _model("number of layers")
    hidden: int | None = _model("width of a layer")
    heads: int | None = _model("attention heads of a transformer or GAT")
    vocab_size: int | None = _model("tokens in the vocabulary")
    outputs: int | None = _model("classes or targets; from the data")
    dropout: float | None = _model("dropout rate", within=_SHARE)
    attention_dropout: float | None = _model("a transformer's rate for attention weights", within=_SHARE)
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"] | None = _model(
        "a transformer's activation; by default its family's, or the pretrained model's"
    )
    fused_qkv: bool = _model("give BERT one matrix for queries, keys and values", False)
    float32_norms: bool = _model("take the statistics of a transformer's norms in float32", True)
    lora_rank: int | None = _model("train a transformer's head, and adapters of this rank in its layers")
    freeze: tuple[str, ...] | None = _model("modules that stay as they are: embeddings,layer_0")
    cache_length: int | None = _model("tokens of each sequence that a decoder's cache holds as it generates")

    data: str | None = _data("a file or folder; by default a built-in data set")
    encoding: str | None = _data("the code page of data files that are not Unicode, such as cp1252 or cp1250")
    text_column: str | None = _data("the table column that holds the text")
    pair_column: str | None = _data("the table column that holds the second text of a pair")
    pairs: bool | None = _data("whether each text has a second half; from the data")
    label_column: str | None = _data("the table column that holds the label")
    time_column: str | None = _data("the column of the edge table that holds the time, for links")
    source_column: str | None = _data("the column of the edge table that holds each edge's source")
    target_column: str | None = _data("the column of the edge table that holds each edge's target")
    smiles_column: str | None = _data("the table column that holds each molecule as SMILES")
    feature_columns: tuple[str, ...] | None = _data(
        "other columns of a table of molecules, to use as features"
    )
    sequence_length: int | None = _data(
        "tokens in a row; by default enough for the longest labelled text",
        within=(lambda x: x >= 8, "at least 8"),
    )
    packing: bool = _data("put several short texts in a row", True)
    pack_texts: int | None = _data("the most labelled texts or sentences that share a row; from the data")
    mask_rate: float = _data("share of tokens hidden for masked LM", 0.15, _PROPORTION)
    directed: bool = _data("keep edges as listed, without adding their reverses", False)
    split: str | None = _data("which of a graph file's splits to use: a number from 0, or OGB's name")
    holdout: float = _data("share kept for testing, if the data has no val or test split", 0.1, _SHARE)
    folds: int | None = _data("cross-validate over this many folds", within=(lambda x: x >= 2, "at least 2"))

    fanout: tuple[int, ...] | None = _shape(
        "sample so many neighbours at each hop, one for each layer: 15,10"
    )
    negatives: int | None = _shape(
        "wrong answers for each link or triple, or for each pair of texts that trains an embedding"
    )
    table_nodes: int | None = _shape("rows of the table of entities or featureless nodes; from the data")
    table_width: int | None = _shape("learned features of each such node")
    relations: int | None = _shape("relations of a knowledge graph; from the data")
    pack_graphs: int | None = _shape("room for graphs in a pack, which is one row of a batch")
    pack_nodes: int | None = _shape("room for nodes in a pack; from the data")
    pack_edges: int | None = _shape("room for edges in a pack; from the data")
    node_features: int | None = _shape("features of a node; from the data")
    edge_features: int | None = _shape(
        "features of an edge; from the data, or 0 for none", within=_NOT_NEGATIVE
    )
    edge_weights: bool | None = _shape("whether an edge's weight scales its message; from the data")
    positions: bool | None = _shape("whether nodes have coordinates, for SchNet; from the data")

    optimizer: Literal["adamw", "adam", "lamb", "sgd"] | None = _optimizer("sgd has momentum 0.9")
    learning_rate: float | None = _optimizer("the rate at its peak")
    decay: Literal["constant", "linear", "cosine"] | None = _optimizer("how the rate falls to zero")
    warmup: float | None = _optimizer("share of the steps over which the rate rises", within=_SHARE)
    weight_decay: float | None = _optimizer("decoupled in adamw and lamb, else L2", within=_NOT_NEGATIVE)
    clip_norm: float | None = _optimizer("clip the gradient to this global norm")
    class_weights: Literal["balanced"] | None = _optimizer(
        "weight the loss so that each class of the training items counts alike"
    )

    epochs: int | None = _length("passes over the data")
    steps: int | None = _length("weight updates, in place of epochs")
    batch_size: int | None = _length("rows in an update: micro_batch_size × micro_batches × replicas")
    micro_batch_size: int | None = _length("rows that an IPU computes at once")
    micro_batches: int | None = _length("micro-batches of one replica in an update")
    replicas: int = _length("data-parallel copies of the model", 1)
    eval_every: int | None = _length("steps between evaluations; by default only at the end")
    patience: int | None = _length(
        "stop after so many evaluations without a lower val_loss, and export the best model; without "
        "eval_every, each epoch ends with one"
    )
    checkpoint_every: int = _length("steps between checkpoints; the last step is always saved", 500)
    seed: int = _length(
        "decides weights, data order and dropout", 0, (lambda x: 0 <= x < 2**31, "0 to 2^31 - 1")
    )

    system: dict | str = _ipu("see `ipujax systems`; or a YAML file, or '{base: bow, ipus: 2}'", "bow")
    execution: Literal["tiles", "fused", "strict"] = _ipu(
        "round as the tiles would, run each operation whole, or keep every tile's data apart", "tiles"
    )
    shards: int = _ipu("IPUs over which each stage's tensors are cut", 1)
    schedule: str = _ipu(
        f"{', '.join(SCHEDULES)}: the pipeline's schedule; phased streams one layer at a time, and "
        "continuous is for decoding",
        "grouped",
    )
    stages: Literal["auto"] | tuple[str, ...] = _ipu(
        "modules that begin each next IPU: layer_3,layer_10", "auto"
    )
    recompute: bool = _ipu("stash only each stage's inputs", False)
    recompute_layers: bool = _ipu("recompute each transformer layer on its own in the backward pass", False)
    memory_proportion: float | tuple[float, ...] | None = _ipu(
        "share of a tile for an operation's temporaries, or one for each IPU", within=_PROPORTION
    )
    memory_margin: float = _ipu("share of a tile's memory that the planner tries to leave free", 0.0, _SHARE)
    offload: Literal["optimizer", "auto"] | None = _ipu("what lives in Streaming Memory")
    shard_optimizer: bool = _ipu("give each replica only its share of the optimizer's state", True)
    device_iterations: int = _ipu("steps that share one call of the host; it changes modeled times alone", 1)
    batch_on_chip: bool | None = _ipu("keep the batch in SRAM, with no copy; by default for one whole graph")
    precision: Precision = _ipu("-sr rounds stochastically; mixed keeps float32 weights", "float32")
    partials: Literal["float32", "float16"] = _ipu("accumulator type of float16 matmuls", "float32")
    overflow: Literal["inf", "saturate", "nan"] = _ipu("what a float16 overflow gives", "inf")
    loss_scale: Literal["auto"] | float | None = _ipu("a number, or auto")

    def __post_init__(self) -> None:
        if isinstance(self.system, ipujax.System):
            object.__setattr__(self, "system", system_fields(self.system))
        for field in dataclasses.fields(self):
            value = coerce(field.name, getattr(self, field.name), field.type)
            accepts, wording = field.metadata["within"]
            for item in value if isinstance(value, tuple) else [value]:
                if type(item) in (int, float) and not accepts(item):
                    raise ValueError(f"{field.name} must be {wording}, not {item}")
            object.__setattr__(self, field.name, value)
        for key, limit in _LIMITS.items():
            if (getattr(self, key) or 0) > limit:
                raise ValueError(f"{key} must be at most {limit:,}, not {getattr(self, key):,}")
        if self.fanout is not None and not 0 < len(self.fanout) <= _LIMITS["layers"]:
            raise ValueError(f"fanout must have from 1 to {_LIMITS['layers']:,} numbers, as in 15,10")
        if self.fanout and sum(nodes_by_hop(self.fanout)) > _MOST_TREE_NODES:
            raise ValueError(f"fanout must reach at most {_MOST_TREE_NODES:,} nodes over all its hops")
        if self.pair_column is not None and self.pairs is False:
            raise ValueError(f"pair_column is {self.pair_column!r}, but pairs is false")
        if self.epochs and self.steps:
            raise ValueError(f"give epochs ({self.epochs}) or steps ({self.steps}), not both")
        require_choice("schedule", self.schedule, registered(self.schedule))
        if self.model != RunConfig.model or self.task is not None:
            _check_registered(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML file or, given a run's directory, the configuration of its latest checkpoint."""
        path = Path(path).expanduser()
        if path.is_dir():
            path /= UNFINISHED if (path / UNFINISHED).is_file() else "config.yaml"
        values = read_mapping(path, ["version", "train_step", "pipeline", *KEYS])
        if "train_step" in values or "pipeline" in values:
            raise ValueError(
                f"{path} holds options for a function of your own, not a run. "
                f"Use `ipujax estimate MODULE:FUNCTION --options {path}`, "
                "or in Python ipujax.analysis.tuning.load_options"
            )
        try:
            return cls.from_dict(values)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def named(cls, target: str) -> Self:
        """Interpret a command's argument: a model, a YAML file, a run directory, or a pretrained model."""
        from ipujax.data.hub import is_hub_name
        from ipujax.models import model_names

        path, names = Path(target).expanduser(), model_names()
        if target in names:
            return cls().replace(model=target)
        if path.is_file() or path.suffix in (".yaml", ".yml") or (path / "config.yaml").is_file():
            return cls.load(path)
        if "/" in target or path.is_dir() or is_hub_name(target):
            return cls(pretrained=target)
        raise ValueError(
            f"{target!r} is not a YAML file, a Hugging Face name such as google-bert/bert-base-uncased, "
            f"or one of {', '.join(names)}.{suggest(target, names)}"
        )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Make a configuration from the values that `to_dict` gives."""
        if str(version := values.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise ValueError(f"version is {version!r}, and this ipujax reads version {FORMAT_VERSION}")
        refuse_unknown(values, ["version", *KEYS])
        return cls(**{key: value for key, value in values.items() if key != "version"})

    def to_dict(self) -> dict[str, Any]:
        """Return plain values for YAML or JSON, without the choices left open."""
        values = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        lists = {key: list(value) for key, value in values.items() if isinstance(value, tuple)}
        return {"version": FORMAT_VERSION} | values | lists

    def to_yaml(self) -> str:
        """Return the text of a file that `load` reads."""
        return dump_yaml(self.to_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the configuration as YAML."""
        Path(path).write_text(self.to_yaml(), encoding="utf-8")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. A field that they make redundant is dropped, the batch size last."""
        refuse_unknown(changes, KEYS)
        values = dataclasses.asdict(self) | changes
        for rivals in (("epochs", "steps"), ("micro_batch_size", "micro_batches", "batch_size")):
            unchanged = [key for key in rivals if key not in changes]
            touched = len(unchanged) < len(rivals) or "replicas" in changes
            if touched and unchanged and all(values[key] is not None for key in rivals):
                values[unchanged[0]] = None
        return type(self)(**values)

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with `defaults` in the fields left open."""
        return dataclasses.replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def need(self, key: str) -> Any:
        """Return a field's value, and raise an error if it is still open."""
        if (value := getattr(self, key)) is None:
            raise ValueError(
                f"{key} is not set. Set it, or use a run's config.yaml, which has it from the data"
            )
        return value

    @property
    def micro_batch_rows(self) -> int:
        """The rows that an IPU computes at once. Resolving leaves `micro_batch_size` itself open."""
        return self.need("batch_size") // (self.need("micro_batches") * self.replicas)

    @property
    def has_table(self) -> bool:
        """Whether the nodes of sampled neighbourhoods have learned features, and none of their own."""
        return self.fanout is not None and self.table_nodes is not None and self.node_features is None


KEYS = tuple(field.name for field in dataclasses.fields(RunConfig))


def _check_registered(config: RunConfig) -> None:
    """Refuse an unknown model or task. The registries import JAX, so they are not loaded with this module."""
    from ipujax.models import family_named
    from ipujax.train.tasks.registry import all_tasks

    family_named(config.model)
    if config.task is not None:
        require_choice("task", config.task, dict.fromkeys(task.name for task in all_tasks()))
