"""The `ipujax` command: arguments and printing, with the work done elsewhere.

A command is a module with a docstring (its first line is the summary), an `EXAMPLE`, `add_arguments(parser)`
and `run(args)`, which returns an `Output`. It imports JAX only inside `run`, so that help is instant.
`--json`, errors and exit codes are handled here, once. Text that cannot wait goes to `args.stream`.
"""

import argparse
import contextlib
import contextvars
import io
import json
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ipujax import __version__
from ipujax.advice_style import ADVICE_STYLE, AdviceStyle
from ipujax.cli.cache import use_compilation_cache
from ipujax.cli.common import Output, Parser, printable, require_destination
from ipujax.cli.waiting import showing_status

COMMANDS = [
    "train",
    "predict",
    "generate",
    "estimate",
    "tune",
    "sweep",
    "compare",
    "systems",
    "calibrate",
    "bench",
]
# What the library raises for wrong use, bad files, a model that does not fit, and a loss that is not finite;
# and JAX, for a size beyond 32 bits.
_EXPECTED = (ValueError, TypeError, OSError, MemoryError, FloatingPointError, OverflowError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 1 for a failure, 2 for bad arguments, 130 for an interrupt."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode most scripts
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    use_compilation_cache()
    try:
        if args.json not in (None, "-"):
            _require_json_destination(args)
        with showing_status(getattr(args, "quiet", False)) as status:
            args.stream = None if args.json == "-" else status.watching(sys.stdout)  # for a result in parts
            output = contextvars.copy_context().run(_run, args)
        _show(output, args.json)
        return output.status
    except KeyboardInterrupt as interrupt:
        print(f"\n{str(interrupt) or 'Interrupted.'}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        print(printable(_explain(error, args.command)), file=sys.stderr, flush=True)
        if getattr(args, "coordinator", None):
            os._exit(1)  # JAX's exit handler would wait for the other processes
        return 1


def _run(args: argparse.Namespace) -> Output:
    ADVICE_STYLE.set(
        AdviceStyle(frozenset({*getattr(args, "config_keys", ()), *vars(args)}), writes_code=False)
    )
    # What a user's own code prints must not mix with the result.
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.showwarning = lambda message, *_: print(printable(f"note: {message}"), file=sys.stderr)
        return args.run(args)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands, without importing JAX."""
    parser = Parser(
        prog="ipujax",
        description="Train and size JAX models on virtual Graphcore IPUs.",
        epilog="example:\n  ipujax train bert\n  ipujax estimate --help",
    )
    parser.add_argument("--version", action="version", version=f"ipujax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        example = "example:\n" + "\n".join(f"  {line}" for line in module.EXAMPLE.strip().splitlines())
        command = commands.add_parser(name, help=about.splitlines()[0], description=about, epilog=example)
        command.add_argument(
            "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE.json, or print it"
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _require_json_destination(args: argparse.Namespace) -> None:
    # In `systems --json chip.yaml`, the word after the flag is an input, and must not be overwritten.
    if not args.json.lower().endswith(".json"):
        raise ValueError(f"--json {args.json} must end in .json. To print JSON, put --json last")
    require_destination("--json", args.json)
    others = [value for name, value in vars(args).items() if name != "json" and isinstance(value, str)]
    if os.path.exists(args.json) and any(
        os.path.exists(x) and os.path.samefile(x, args.json) for x in others
    ):
        raise ValueError(f"--json {args.json} would overwrite a file that another argument names")


def _show(output: Output, destination: str | None) -> None:
    if destination != "-" and output.text:
        print(printable(output.text))
    if destination == "-" and output.data is not None:
        print(json.dumps(output.data))
    elif destination and output.data is not None:
        Path(destination).write_text(json.dumps(output.data) + "\n", encoding="utf-8")
    sys.stdout.flush()


def _explain(error: Exception, command: str) -> str:
    """Return a message for a user's mistake, or the traceback for one of ours."""
    place = _users_line(error)
    if os.environ.get("IPUJAX_TRACEBACK") or not (place or isinstance(error, _EXPECTED)):
        return "".join(traceback.format_exception(error)).rstrip()
    message = (
        f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    )
    return f"ipujax {command}: error: {place}{message}"


def _users_line(error: Exception) -> str:
    """Say where the user's own code raised, if a command ran any: at the last line outside the libraries."""
    libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: "
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_library = frame.filename.startswith(libraries) or "-packages" in frame.filename
        if not is_library and os.path.isfile(frame.filename):
            return f"{frame.filename}:{frame.lineno}: {type(error).__name__}: "
    return ""
