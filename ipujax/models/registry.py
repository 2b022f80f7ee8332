"""The registry of model families: all that training, prediction and estimates know about a model."""

import abc
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import flax.linen as nn
from flax import traverse_util

from ipujax.data.hub import model_file
from ipujax.data.tables.records import read_json_object
from ipujax.models.weights import Weights, flattened, save_weights
from ipujax.plugins import load_plugins
from ipujax.reading import DataError, PathLike

if TYPE_CHECKING:
    from ipujax.train import RunConfig

#: The keys of a run's configuration that describe a model. Each family reads some of them.
MODEL_KEYS = frozenset({
    "layers", "hidden", "heads", "dropout", "attention_dropout", "activation", "fused_qkv", "float32_norms",
    "recompute_layers", "cache_length", "edge_features", "edge_weights", "positions", "lora_rank",
})  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family(abc.ABC):
    """Models that share an architecture. A subclass defines `build`, and `register` makes one known."""

    name: str
    #: "text", "graph", "events" or "image". With the task's name, it decides the data and the loss
    inputs: str
    tasks: tuple[str, ...]  #: what it can be trained for; the first is the default
    #: each name that a configuration's `model` may be, and the sizes that it stands for
    presets: Mapping[str, Mapping[str, Any]]
    keys: tuple[str, ...] = ()  #: those of `MODEL_KEYS` that it reads, besides the ones that its presets set
    searched_keys: tuple[str, ...] = ()  #: switches that change no result, which the tuner tries both ways
    model_type: str | None = None  #: its name in a Hugging Face `config.json`, if it reads such checkpoints
    #: Whether its module has a collection `state`, which stays in SRAM and passes from each micro-batch to
    #: the next. It is zeros as an epoch, an evaluation or a prediction starts. Exports leave it out.
    carries_state: bool = False
    #: A last `nn.Dense` that an export rescales, so that other libraries get a regression in its own units.
    regression_head: str | None = None

    @property
    def takes_pretrained(self) -> bool:
        """Whether an export can stand as `pretrained`. A text model's holds its vocabulary too."""
        return self.inputs == "text"

    @abc.abstractmethod
    def build(self, config: "RunConfig") -> nn.Module:
        """Return the module for a resolved configuration's task. It is called on `(batch, train=...)`."""

    def resolve(self, config: "RunConfig") -> "RunConfig":
        """Fill in the choices that the configuration leaves to the model. Its task is already set."""
        return config.with_defaults(**self.presets[config.model])

    def tables(self, config: "RunConfig") -> tuple[str, ...]:
        """Name the parameters that training updates only in the rows that it looks up, as `row_wise` does."""
        return ()

    def task_of(self, config: "RunConfig") -> str:
        """Return the configured task, or else the default. One that this family cannot do is refused."""
        task = config.task or self.tasks[0]
        if task not in self.tasks:
            raise ValueError(
                f"the task of model {config.model} must be {' or '.join(self.tasks)}, not {task}"
            )
        return task

    def unused_keys(self) -> frozenset[str]:
        """Return the keys of a configuration that only other families read."""
        return MODEL_KEYS.difference(self.keys, *self.presets.values())

    def dtype(self, config: "RunConfig") -> str:
        """Return the type of the activations at the configured precision."""
        return "float32" if config.precision == "float32" else "float16"

    def max_length(self, config: "RunConfig") -> int:
        """Return the most tokens that a text model takes in one sequence. By default there is no limit."""
        return sys.maxsize

    def vocab_size(self, config: "RunConfig") -> int:
        """Return the number of tokens that a text model has room for."""
        return config.need("vocab_size")

    def head_modules(self, params: Any) -> set[str]:
        """Return the top-level modules that a pretrained model may lack, which train beside adapters."""
        return set()

    def load_params(self, source: PathLike, params: Any, classes: Sequence[str] = ()) -> dict[str, Any]:
        """Return what `export` wrote, with the structure and dtypes of `params`, which may be shapes."""
        weights = Weights(source)
        leaves = {
            name: weights.like(leaf, name, weights.get(name)) for name, leaf in flattened(params, ".").items()
        }
        return traverse_util.unflatten_dict(leaves, sep=".")

    def export(
        self,
        folder: PathLike,
        config: "RunConfig",
        params: Any,
        classes: Sequence[str] = (),
        token_ids: Mapping[str, int] | None = None,
    ) -> None:
        """Write the trained model into a folder.

        Args:
            classes: the names of its outputs.
            token_ids: the special tokens of a new vocabulary by role, such as `{"eos": 3, "pad": 0}`.
        """
        save_weights(Path(folder), flattened(params, "."))


FAMILIES: dict[str, Family] = {}
_F = TypeVar("_F", bound=Family)


def register(family: _F) -> _F:
    """Make a family known to every command, and return it. It replaces an earlier one of the same name."""
    if not family.tasks:
        raise ValueError(f"family {family.name} needs at least one task")
    for other in FAMILIES.values():
        taken = family.presets.keys() & other.presets.keys()
        if family.model_type is not None and family.model_type == other.model_type:
            taken.add(family.model_type)
        if taken and other.name != family.name:
            raise ValueError(f"{min(taken)!r} already names a model of family {other.name}")
    FAMILIES[family.name] = family
    return family


def model_names() -> list[str]:
    """Return every name that a configuration's `model` may be."""
    load_plugins()
    return [name for family in FAMILIES.values() for name in family.presets]


def family_named(model: str) -> Family:
    """Return the family of a model such as `bert-large` or `gcn`."""
    if not any(model in family.presets for family in FAMILIES.values()):
        load_plugins()
    for family in FAMILIES.values():
        if model in family.presets:
            return family
    names = model_names()
    close = get_close_matches(model.lower(), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else "If another package registers it, install that."
    raise ValueError(f"model must be {', '.join(names)}, not {model!r}. {hint}")


class UnknownFamily(DataError):
    """A checkpoint's architecture is not that of any registered family."""


def checkpoint_family(name_or_path: PathLike, kind: type[_F] = Family) -> _F:
    """Return the family of a Hugging Face model or folder, which must be of this `kind`."""
    path = model_file(name_or_path, "config.json")
    model_type = str(read_json_object(path).get("model_type", "bert"))  # the first BERTs give none
    if not any(family.model_type == model_type for family in FAMILIES.values()):
        load_plugins()
    known = {f.model_type: f for f in FAMILIES.values() if f.model_type and isinstance(f, kind)}
    if model_type not in known:
        supported = ", ".join(f"{family.name} ({key!r})" for key, family in known.items())
        raise UnknownFamily(path, f"model_type is {model_type!r}, and the models that work are {supported}")
    return known[model_type]


def family_of(config: "RunConfig") -> Family:
    """Return the family of a configuration's pretrained model, or else that of its `model`."""
    named = family_named(config.model)
    if config.pretrained is None:
        return named
    if not named.takes_pretrained:
        raise ValueError(f"pretrained applies to text models, not to model {config.model}")
    return checkpoint_family(config.pretrained) if named.model_type else named
