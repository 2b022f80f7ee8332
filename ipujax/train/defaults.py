"""Makes every choice that a configuration leaves open and that needs no data, and refuses contradictions."""

import dataclasses
import math
from typing import Any

from ipujax.models import BertConfig, DecoderConfig, load_bert_config, load_decoder_config
from ipujax.models.text.decoder_files import is_decoder
from ipujax.train.config import RunConfig

TEXT_TASKS = ("mlm", "classification", "regression", "tagging", "span")
_TEXT_SIZES = ("layers", "hidden", "heads", "vocab_size")
_USUAL_OUTPUTS = {
    "classification": 2,
    "regression": 1,
    "tagging": 9,
}  # where there is no data; CoNLL-2003 has 9
_GNN_FOR_TASK = {"node": "gcn", "link": "gcn", "graph": "gin", "regression": "schnet"}
_GNN_SIZES: dict[str, dict[str, Any]] = {  # those of `ipujax.models`, which cites the papers
    "gcn": dict(layers=2, hidden=16, dropout=0.5),
    "gat": dict(layers=2, hidden=8, heads=8, dropout=0.6),
    "gin": dict(layers=4, hidden=32, dropout=0.0),
    "sage": dict(layers=2, hidden=64, dropout=0.5),
    "schnet": dict(layers=4, hidden=100, edge_features=0, positions=True),
}
_GNN_TRAINING: dict[str, dict[str, Any]] = {
    "node": dict(optimizer="adam", learning_rate=0.01, decay="constant", warmup=0.0, weight_decay=5e-4),
    "link": dict(optimizer="adamw", learning_rate=0.003, decay="linear", warmup=0.0, weight_decay=0.0),
    "graph": dict(optimizer="adamw", learning_rate=0.01, decay="linear", warmup=0.0, weight_decay=0.0),
    "regression": dict(optimizer="adamw", learning_rate=0.002, decay="cosine", warmup=0.05, weight_decay=0.0),
}
# Epochs, and rows in a batch.
_TEXT_LENGTHS = dict.fromkeys(TEXT_TASKS, (3, 32)) | {"mlm": (5, 32), "span": (2, 16), "clm": (3, 8)}
_GRAPH_LENGTHS = {"node": (200, 1), "graph": (100, 4), "regression": (10, 4)}
_SAMPLED_EPOCHS = 3
_SAMPLED_STEPS = 300  # the least, so that a few labels get more epochs
_SAMPLED_ROWS = 512  # the most: a batch halves until its features take no more than the next
_SAMPLED_BATCH_BYTES = 2**26


def resolve(config: RunConfig) -> RunConfig:
    """The configuration with its defaults. Resolving it again changes nothing."""
    config = with_family(config)
    config = config.with_defaults(task=default_task(config))
    config = _text_defaults(config) if config.is_text else _gnn_defaults(config)
    if config.is_sampled:
        epochs, batch_rows = _SAMPLED_EPOCHS, _sampled_rows(config)
    else:
        epochs, batch_rows = (_TEXT_LENGTHS if config.is_text else _GRAPH_LENGTHS)[config.need("task")]
    if config.steps is None:
        config = config.with_defaults(epochs=epochs)
    return _batch_arithmetic(config, batch_rows)


def with_family(config: RunConfig) -> RunConfig:
    """With `decoder` for its model, if it left the model to a pretrained one that is a decoder."""
    if config.model == "bert" and config.pretrained is not None and is_decoder(config.pretrained):
        return config.replace(model="decoder")
    return config


def resolve_sampled(config: RunConfig, items: int) -> RunConfig:
    """`resolve`, with enough epochs for so many training items."""
    resolved = resolve(config)
    if config.epochs or config.steps:
        return resolved
    batches = math.ceil(items / resolved.need("batch_size"))
    return resolved.replace(epochs=max(math.ceil(_SAMPLED_STEPS / batches), _SAMPLED_EPOCHS))


def row_bytes(config: RunConfig) -> int:
    """Of the features in a sampled row."""
    width = config.table_width if config.has_table else config.node_features
    return 4 * sum(config.row_slots) * (width or 1)


def _sampled_rows(config: RunConfig) -> int:
    rows = max(_SAMPLED_BATCH_BYTES // row_bytes(config), 1)
    return min(2 ** (rows.bit_length() - 1), _SAMPLED_ROWS)


def default_task(config: RunConfig) -> str:
    """The task, where there is no data to tell it. One that the model cannot do is refused."""
    if config.is_bert:
        usual, able = "mlm", TEXT_TASKS
    elif config.is_decoder:
        usual, able = "clm", ("clm",)
    elif config.model == "schnet":
        usual, able = "regression", ("graph", "regression")
    else:
        usual, able = "node", _GNN_FOR_TASK
    task = config.task or usual
    if task not in able:
        raise ValueError(f"the task of model {config.model} must be {' or '.join(able)}, not {task}")
    return task


def text_config(config: RunConfig) -> BertConfig | DecoderConfig:
    """The architecture: the pretrained model's, or a preset with the configured sizes."""
    sizes = {key: value for key in _TEXT_SIZES if (value := getattr(config, key)) is not None}
    if config.is_bert:
        preset = BertConfig.preset(config.model.partition("-")[2] or "tiny")
    else:
        preset = DecoderConfig.preset("gpt2-tiny" if config.model == "decoder" else config.model)
    activation = {"activation": config.activation} if config.activation else {}
    if config.pretrained is None:
        hidden = sizes.get("hidden", preset.hidden)
        scaled = {
            "heads": max(hidden * preset.heads // preset.hidden, 1),
            "intermediate": hidden * preset.intermediate // preset.hidden,
        }
        positions = max(preset.max_positions, config.sequence_length or 0)
        return preset.replace(max_positions=positions, **scaled | sizes | activation)
    stored = (load_bert_config if config.is_bert else load_decoder_config)(config.pretrained, **activation)
    is_named = config.model not in ("bert", "decoder")
    named = {"layers": preset.layers, "hidden": preset.hidden} if is_named else {}
    for key, value in (named | sizes).items():
        if getattr(stored, key) != value:
            raise ValueError(f"{key} is {value}, but the pretrained model has {getattr(stored, key)}")
    if (config.sequence_length or 0) > stored.max_length:
        raise ValueError(
            f"sequence_length is {config.sequence_length}, "
            f"but the pretrained model has at most {stored.max_length}"
        )
    return stored


def _text_defaults(config: RunConfig) -> RunConfig:
    model = text_config(config)
    if config.task == "regression" and config.outputs not in (None, 1):
        raise ValueError(f"outputs is {config.outputs}, but regression on text has one")
    # 1e-3 suits BERT-Tiny. Scaled so, fine-tuning BERT-Base gets 3e-5, within Devlin et al.'s range.
    scale = 128 / model.hidden * (2 / model.layers if config.pretrained else 1)
    # BERT-Tiny underfits, so dropout only slows it.
    config = config.with_defaults(dropout=model.hidden_dropout if model.hidden > 128 else 0.0)
    return config.with_defaults(
        **{key: getattr(model, key) for key in _TEXT_SIZES},
        attention_dropout=config.dropout,
        outputs=_USUAL_OUTPUTS.get(config.need("task")),
        sequence_length=min(128, model.max_length),
        optimizer="adamw",
        learning_rate=float(f"{1e-3 * min(scale, 1):.1g}"),
        decay="linear",
        warmup=0.05,
        weight_decay=0.01,
    )


def _gnn_defaults(config: RunConfig) -> RunConfig:
    if config.pretrained is not None:
        raise ValueError(f"pretrained applies to BERT and decoders, not to model {config.model}")
    task = config.need("task")
    config = config.replace(model=_GNN_FOR_TASK[task]) if config.model == "gnn" else config
    if config.is_sampled:
        config = _sampling_defaults(config)
    elif (config.model, task) == ("gat", "node"):  # Veličković et al.'s rate, which needs longer
        config = config.with_defaults(learning_rate=0.005, epochs=None if config.steps else 300)
    return config.with_defaults(**_GNN_SIZES[config.model], **_GNN_TRAINING[task])


def _sampling_defaults(config: RunConfig) -> RunConfig:
    if config.task == "link":
        if config.folds:
            raise ValueError("folds does not apply to task link: holdout sets the share of edges to test on")
        fanout = (10, *[5] * ((config.layers or 2) - 1))
        hidden = None if config.model == "gat" else 64
        config = config.with_defaults(fanout=fanout, negatives=1, hidden=hidden, dropout=0.0)
    hops = len(config.need("fanout"))
    if config.layers not in (None, hops):
        raise ValueError(f"layers is {config.layers}, so fanout needs as many numbers, and it has {hops}")
    if config.has_table:  # L2 would wipe out the rows that a batch leaves alone
        config = config.with_defaults(table_width=32, optimizer="adamw", learning_rate=0.01)
    elif config.data is None:  # an estimate from the fan-out alone
        config = config.with_defaults(node_features=64)
    if config.data is None and config.task == "node":
        config = config.with_defaults(outputs=_USUAL_OUTPUTS["classification"])
    return config.with_defaults(layers=hops, decay="linear")


def _batch_arithmetic(config: RunConfig, usual_rows: int) -> RunConfig:
    """Settles `batch_size` and `micro_batches`. The micro-batch size is left to follow from them, so that
    another replica count keeps the same update."""
    batch, size = config.batch_size, config.micro_batch_size
    count, replicas = config.micro_batches, config.replicas
    if size and count:
        if batch not in (None, size * count * replicas):
            raise ValueError(
                f"batch_size is {batch}, but micro_batch_size {size} × micro_batches {count} × replicas "
                f"{replicas} is {size * count * replicas}. Leave one of the first three out."
            )
        batch = size * count * replicas
    factor, name = (size, "micro_batch_size") if size else (count or 1, "micro_batches")
    unit = factor * replicas
    batch = batch or -(-usual_rows // unit) * unit
    if batch % unit:
        near = " or ".join(str(n) for n in (batch // unit * unit, batch // unit * unit + unit) if n)
        raise ValueError(
            f"batch_size {batch} does not divide into {name} {factor} × replicas {replicas}. Use {near}."
        )
    count = batch // unit if size else factor
    return dataclasses.replace(config, batch_size=batch, micro_batches=count, micro_batch_size=None)
