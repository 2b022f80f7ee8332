"""What commands share: their result, and a flag for each key of the run configuration."""

import argparse
import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from ipujax.advice_style import ADVICE_STYLE, rule_out
from ipujax.train.config import KEYS, RunConfig
from ipujax.train.schema import choices_of, suggest

if TYPE_CHECKING:
    from ipujax.train.targets import Target

# Control characters but for tabs and line ends, and those that reverse the text around them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Output(NamedTuple):
    """What a command prints, what `--json` gives in its place, and the exit code."""

    text: str
    data: Any
    status: int = 0


class Parser(argparse.ArgumentParser):
    """A parser with short errors that suggest a flag. It takes no abbreviations, which a new flag breaks."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self._is_mixing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self._is_mixing:  # argparse calls back here for each of its two passes
            return super().parse_known_args(args, namespace)
        if self._subparsers:
            parsed, unknown = super().parse_known_args(args, namespace)
        else:  # so that an optional word may also follow a flag
            self._is_mixing = True
            try:
                parsed, unknown = self.parse_known_intermixed_args(args, namespace)
            finally:
                self._is_mixing = False
        if unknown:
            flag = unknown[0].partition("=")[0]
            self.error(f"unknown argument {flag}.{suggest(flag, self._option_string_actions)}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\nSee `{self.prog} --help`.\n")


def add_config_flags(parser: argparse.ArgumentParser, keys: Collection[str] = KEYS) -> None:
    """Add a flag for each key. Values stay text, which `RunConfig` parses and checks as it does YAML's."""
    parser.set_defaults(config_keys=tuple(keys))
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(RunConfig):
        if field.name not in keys:
            continue
        title, meaning, kinds = field.metadata["group"], field.metadata["help"], choices_of(field.type)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
        meaning = f"{', '.join(words)}: {meaning}" if len(words) > 1 else meaning
        if field.default is not None:
            meaning += f" (default: {field.default})"
        if bool in kinds:
            how = {"action": argparse.BooleanOptionalAction}
        else:
            how = {"metavar": "N" if int in kinds else "X"}
        groups[title].add_argument(
            f"--{field.name.replace('_', '-')}", default=argparse.SUPPRESS, help=meaning, **how
        )


def config_changes(args: argparse.Namespace) -> dict[str, Any]:
    """Return the configuration flags that were given. `null` opens a choice again, as in YAML."""
    return {key: None if value == "null" else value for key, value in vars(args).items() if key in KEYS}


def add_target(parser: argparse.ArgumentParser, meaning: str) -> None:
    """Add the arguments that `target_and_changes` reads, but for the flags of a configuration."""
    parser.add_argument("target", metavar="TARGET", help=meaning)
    parser.add_argument(
        "--sizes",
        type=_sizes,
        metavar="NAME=N,...",
        help="the sizes that an imported model's inputs leave open",
    )


def _sizes(text: str) -> dict[str, int]:
    pairs = [item.rpartition("=") for item in text.split(",")]
    if not all(name.strip() and size.strip().isdecimal() for name, _, size in pairs):
        raise argparse.ArgumentTypeError(
            f"expected names and numbers, as in height=64,width=48, not {text!r}"
        )
    return {name.strip(): int(size) for name, _, size in pairs}


def target_and_changes(args: argparse.Namespace) -> tuple["Target", dict[str, Any]]:
    """Return the target as it was named, and the flags' changes. Any that mean nothing for it are refused."""
    from ipujax.train.targets import open_target

    target, changes = open_target(args.target, args.sizes), config_changes(args)
    changed = target.replace(**changes)
    changed.refuse_unused_flags()
    ADVICE_STYLE.set(ADVICE_STYLE.get()._replace(writes_code=target.is_users_code))
    rule_out(changed.unused_keys())
    return target, changes


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey, as in `\\x1b`."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def require_destination(flag: str, path: str | None) -> None:
    """Refuse a file that cannot be made now, and not after the work."""
    if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
        raise ValueError(f"{flag} {path} must be a file in a directory that exists")
