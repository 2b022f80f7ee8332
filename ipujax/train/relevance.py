"""Which keys of a configuration mean nothing for its model or its task. This module imports no JAX."""

from collections.abc import Iterable

from ipujax.train.config import RunConfig

_TEXT_ONLY = (
    "vocab_size", "attention_dropout", "text_column", "sequence_length", "packing", "mask_rate",
    "recompute_layers", "activation", "fused_qkv", "float32_norms", "pair_column", "pairs",
    "cache_length", "pack_texts",
)  # fmt: skip
_GRAPHS_ONLY = (
    "directed", "pack_graphs", "pack_nodes", "pack_edges", "node_features", "edge_features", "positions",
    "split", "fanout", "negatives", "time_column", "table_nodes", "table_width",
)  # fmt: skip
_LINKS_ONLY = ("negatives", "time_column")
_TABLE = ("table_nodes", "table_width")
_PACKS = ("pack_graphs", "pack_nodes", "pack_edges")
_UNUSED_BY_GRAPH_MODEL = {
    "gcn": ("heads", "edge_features", "positions"),
    "gat": ("edge_features", "positions"),
    "gin": ("heads", "edge_features", "positions"),
    "sage": ("heads", "edge_features", "positions"),
    "schnet": ("heads", "dropout", "fanout", *_LINKS_ONLY, *_TABLE),
    "gnn": ("heads",),  # it never stands for GAT
}
_UNUSED_BY_TASK = {
    "mlm": ("outputs", "label_column", "pair_column", "pairs", "pack_texts"),
    "tagging": ("pair_column", "pairs"),
    "span": ("outputs", "label_column", "text_column", "pair_column", "pairs", "packing", "pack_texts"),
    "node": _LINKS_ONLY,
    "link": ("outputs", "split"),
    **dict.fromkeys(("graph", "regression"), ("fanout", *_LINKS_ONLY, *_TABLE)),
}
_UNUSED_BY_DECODERS = ("fused_qkv", "mask_rate", *_UNUSED_BY_TASK["mlm"])


def unused_keys(config: RunConfig) -> dict[str, str]:
    """Each key that has no effect, and what it does not apply to. An open task rules nothing out."""
    unused = {"holdout": "cross-validation"} if config.folds else {}
    if config.is_sampled:
        unused |= dict.fromkeys(_PACKS, "sampled neighbourhoods")
        unused |= dict.fromkeys(_TABLE if config.node_features else (), "nodes that have features")
    elif config.task == "node":
        unused |= dict.fromkeys(_TABLE, "a graph without fanout")
    if config.task not in (None, "mlm"):
        unused["mask_rate"] = f"task {config.task}"
    if not config.packing:
        unused["pack_texts"] = "a run without packing"
    unused |= dict.fromkeys(_UNUSED_BY_TASK.get(config.task or "", ()), f"task {config.task}")
    if config.is_text:
        by_model = _GRAPHS_ONLY + (_UNUSED_BY_DECODERS if config.is_decoder else ("cache_length",))
    else:
        by_model = _TEXT_ONLY + _UNUSED_BY_GRAPH_MODEL.get(config.model, ())
    return unused | dict.fromkeys(by_model, f"model {config.model}")


def refuse_unused_flags(config: RunConfig, flags: Iterable[str]) -> None:
    """`flags` are the keys that were given on the command line."""
    unused = unused_keys(config)
    for key in flags:
        if key in unused and getattr(config, key) is not None:
            raise ValueError(f"--{key.replace('_', '-')} does not apply to {unused[key]}")


def unused_notes(config: RunConfig) -> list[str]:
    """A file may be shared between models, and a stored run must still open, so these are not refused."""
    usual = RunConfig()
    return [
        f"{key} does not apply to {what}, and has no effect."
        for key, what in unused_keys(config).items()
        if getattr(config, key) != getattr(usual, key)
    ]
