"""Continue texts with a decoder on virtual IPUs.

The first prompt's text is printed as it comes, then the others, and then on standard error the modeled
times. It takes the likeliest token, unless --temperature, --top-k or --top-p is given.
"""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from ipujax.cli import float8
from ipujax.cli.common import Output, add_config_flags, config_changes, printable

if TYPE_CHECKING:
    from ipujax.train import Generation

EXAMPLE = """
ipujax generate distilbert/distilgpt2 --text "To make a good cup of tea, first"
ipujax generate HuggingFaceTB/SmolLM2-135M-Instruct --text "Tea is" --system bow-pod4 --shards 3
ipujax generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --text "How do I make tea?"
ipujax generate runs/letters --text "Dear" --text "To whom it may" --temperature 0.8 --top-p 0.95
ipujax generate openai-community/gpt2 --text "Tea is" --precision float8 --system c600
"""
_KEYS = (
    "cache_length", "batch_size", "micro_batch_size", "micro_batches", "replicas", "seed", "system",
    "execution", "shards", "schedule", "stages", "memory_proportion", "memory_margin", "offload", "partials",
    "overflow",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ipujax generate MODEL --text TEXT [options]"
    add = parser.add_argument
    add(
        "target",
        metavar="MODEL",
        help="a Hugging Face name or folder, a run's directory or export, or a YAML file with `pretrained`",
    )
    add("--text", action="append", required=True, help="a prompt; may be repeated, for a batch")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="answer each text in the model's chat template; the default for a run that learned to chat",
    )
    add("--system-prompt", metavar="TEXT", help="a system message to put before each text of a chat")
    add("--new-tokens", type=int, default=32, metavar="N", help="the most to add to each (default: 32)")
    add("--temperature", type=float, metavar="X", help="sample, from the logits divided by this")
    add("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens")
    add("--top-p", type=float, metavar="X", help="sample among the fewest tokens that have this probability")
    add(
        "--precision",
        choices=("float32", "float16", "float8"),
        default=argparse.SUPPRESS,
        help="by default float32, or a run's own; float8 also shows its modeled gain and what it changed",
    )
    add_config_flags(parser, _KEYS)


def run(args: argparse.Namespace) -> Output:
    from ipujax.train.inference.generation import converses, generate

    if args.system_prompt is not None and args.chat is False:
        raise ValueError("--system-prompt is part of a chat, so it does not go with --no-chat")
    prompts = args.text
    if args.system_prompt is not None:
        prompts = [
            [{"role": "system", "content": args.system_prompt}, {"role": "user", "content": text}]
            for text in args.text
        ]
    chat = converses(args.target, prompts) if args.chat is None else args.chat
    echoes = ["" if chat else text for text in args.text]  # An answer does not go on from its question.
    unshown = echoes[:1]

    def show(index: int, part: str) -> None:
        if index == 0 and args.stream:
            print(printable("".join([*unshown, part])), end="", file=args.stream, flush=True)
            unshown.clear()

    result = generate(
        args.target,
        prompts,
        chat=chat,
        new_tokens=args.new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        on_text=show,
        **config_changes(args),
    )
    show(0, "".join(f"\n\n{echo}{x.text}" for echo, x in zip(echoes[1:], result.generations[1:])) + "\n")
    if args.stream:
        print(printable(f"\n{_times(result)}"), file=sys.stderr)
    return Output("", _as_json(result))


def _times(result: "Generation") -> str:
    from ipujax.report.units import counted, duration, per_second

    report = result.report
    ipus = int(report.peak_bytes.any(1).sum())
    sequences = min(result.batch_size, len(result.generations))
    lines = [
        f"Modeled on {counted(ipus, 'IPU')} of {report.plan.system.name}, for a batch of "
        f"{result.batch_size:,} with a cache of {result.cache_length:,} tokens:",
        f"  first token   {duration(result.modeled_first_token_seconds)}",
        f"  each further  {duration(result.modeled_seconds_per_token)} "
        f"({per_second(sequences / result.modeled_seconds_per_token)} tokens/s in all)",
    ]
    if report.seconds["streaming"]:
        lines.append("Weights are read from Streaming Memory for every token. More IPUs would hold them.")
    if result.float8:
        lines += ["", float8.as_text(result.float8)]
    return "\n".join(lines)


def _as_json(result: "Generation") -> dict[str, Any]:
    data = {"version": 1, **result._asdict()}
    data |= {"generations": [x._asdict() for x in result.generations], "report": result.report.to_dict()}
    return data | {"float8": float8.as_json(result.float8) if result.float8 else None}
