"""`generate`: from a decoder and prompts to text, with the modeled time that it would take."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ipujax
from ipujax.data import ChatTemplate, Tokenizer
from ipujax.data.files import note
from ipujax.data.text.conversations import Message, as_messages
from ipujax.models import family_of, load_end_ids, model_names
from ipujax.train.config import RunConfig
from ipujax.train.inference.cached import Prompts, plan_calls
from ipujax.train.inference.decoders import decoding, load_params
from ipujax.train.inference.float8 import Comparison
from ipujax.train.inference.float8_decoding import Float8Decoder
from ipujax.train.inference.prediction import is_published
from ipujax.train.inference.token_choice import TokenChoice
from ipujax.train.loop.exports import whole_export
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.text.base import pretrained_tokenizer

_KEPT_FROM_A_RUN = ("system", "shards", "execution", "precision", "partials", "overflow", "float32_norms")
_CACHE_STEP = 32  # a default cache is a multiple of it, so that like prompts share a compilation


class Continuation(NamedTuple):
    """What a decoder wrote after one prompt."""

    prompt: str | list[Message]
    text: str  #: what the model added
    tokens: list[int]  #: of that text
    ended: bool  #: whether the model ended the text itself


class Generation(NamedTuple):
    """The texts and their modeled times, which are for a batch and leave out the host's choice of tokens."""

    generations: list[Continuation]
    modeled_first_token_seconds: float
    modeled_seconds_per_token: float
    batch_size: int
    cache_length: int
    report: "ipujax.Report"  #: of one further token
    float8: Comparison | None


def generate(
    model: RunConfig | str | os.PathLike[str],
    prompts: str | Sequence[str | list[Message]],
    *,
    chat: bool | None = None,
    new_tokens: int = 32,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    on_text: Callable[[int, str], None] | None = None,
    **changes: Any,
) -> Generation:
    """Continue each prompt on virtual IPUs. It is greedy, unless `temperature`, `top_k` or `top_p` is given.

    Args:
        model: a Hugging Face name or folder, a run's directory or its export, or a configuration (or its
            YAML file) that names a `pretrained` model.
        prompts: texts or, for a chat, also lists of messages.
        chat: put each prompt in the model's chat template, and stop at the end of the answer. By default
            that is done for lists of messages, and for a run that was trained on conversations.
        new_tokens: the most to add to a prompt. The model may end its text sooner.
        on_text: is given a prompt's index and each new part of its text, as that comes.
        changes: to the configuration, such as `system`, `shards`, `cache_length` or `seed`.
            `precision` may also be `"float8"`.
    """
    choice = TokenChoice(temperature, top_k, top_p)
    if not (isinstance(new_tokens, int) and new_tokens > 0):
        raise ValueError(f"new_tokens must be a whole number above 0, not {new_tokens!r}")
    own = _opened(model)
    is_float8 = changes.get("precision") == "float8"
    if is_float8:
        changes = {"partials": "float16"} | changes | {"precision": "float16"}
    config = own.replace(**changes)
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    tokenizer = pretrained_tokenizer(config)
    chat = converses(config, texts) if chat is None else chat
    asked = (_chats if chat else _prompts)(config, tokenizer, texts, new_tokens)
    work = decoding(_with_cache(config, asked), len(texts))
    if is_float8:
        float8 = Float8Decoder(work, load_params(config, work), asked)
        plan, params = float8.plan, float8.quantized.params
    else:
        float8 = None
        plan = plan_calls(work, work.fn, asked.length)  # before any weight is fetched
        params = load_params(config, work)

    # A prompt's draws do not depend on the rest of its batch.
    rngs = [np.random.default_rng([config.seed, index]) for index in range(len(texts))]

    def choose(index: int, logits: np.ndarray) -> int:
        if not np.isfinite(logits).all():
            advice = "" if config.precision == "float32" else "; try precision float32, or overflow saturate"
            raise FloatingPointError(f"the logits of prompt {index + 1} are not finite{advice}")
        return choice(logits[: len(tokenizer)], rngs[index])  # a vocabulary may end in padding

    drafts = [_Draft(tokenizer, ids, asked) for ids in asked.ids]
    for index, token, logits in asked.continued(work, plan.steps, params, choose):
        if float8:
            float8.note(index, token, logits)
        if (part := drafts[index].add(token)) and on_text:
            on_text(index, part)
    return Generation(
        generations=[Continuation(text, x.text, x.tokens, x.ended) for text, x in zip(texts, drafts)],
        modeled_first_token_seconds=plan.first_token_seconds,
        modeled_seconds_per_token=plan.report.step_seconds,
        batch_size=work.batch_size,
        cache_length=work.cache_length,
        report=plan.report,
        float8=float8.compared(own) if float8 else None,
    )


def converses(model: RunConfig | str | os.PathLike[str], prompts: Sequence[Any]) -> bool:
    """Return whether `generate` takes these prompts for chats by default."""
    return any(isinstance(prompt, list) for prompt in prompts) or task_of(_opened(model)).converses


def _opened(model: RunConfig | str | os.PathLike[str]) -> RunConfig:
    """Return the configuration of a decoder whose weights are those of `pretrained`."""
    if isinstance(model, RunConfig):
        config = model
    elif is_published(model):
        config = RunConfig(offload="auto").replace(pretrained=model)
    elif Path(model).suffix in (".yaml", ".yml") or (model in model_names() and not Path(model).exists()):
        config = RunConfig.named(os.fspath(model))
    else:
        export = whole_export(Path(model).expanduser())
        if not task_of(export.config).generates:
            raise ValueError(f"{model} is no decoder, and cannot generate; use `ipujax predict`")
        kept = {key: getattr(export.config, key) for key in _KEPT_FROM_A_RUN}
        config = RunConfig(offload="auto").replace(pretrained=export.folder, task=export.config.task, **kept)
    if config.pretrained is None:
        raise ValueError(
            f"model {config.model} has sizes but no weights. Name a Hugging Face model, such as "
            "openai-community/gpt2, or a run; `ipujax estimate --cache-length N` needs no weights"
        )
    load_end_ids(config.pretrained)  # to refuse what is no decoder, and say which families work
    return config


def _prompts(config: RunConfig, tokenizer: Tokenizer, texts: Sequence[Any], new_tokens: int) -> Prompts:
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError("prompts must be one or more texts")
    encoded = tokenizer.encode_prompts(texts)
    for number, ids in enumerate(encoded, 1):
        if not len(ids):
            raise ValueError(f"prompt {number} is empty, and this model needs a token to begin from")
    return Prompts(encoded, new_tokens, load_end_ids(config.need("pretrained")))


def _chats(config: RunConfig, tokenizer: Tokenizer, chats: Sequence[Any], new_tokens: int) -> Prompts:
    if not chats or not all(isinstance(each, str | list) for each in chats):
        raise ValueError("prompts must be one or more texts, or lists of messages")
    if not tokenizer.chat_template:
        note(
            config.need("pretrained"),
            "has no chat template, so a plain one is used, which it has not learned",
        )
    end_ids = load_end_ids(config.need("pretrained"))
    template, encoded = ChatTemplate(tokenizer, end_ids), []
    for number, each in enumerate(chats, 1):
        try:
            messages = as_messages([each] if isinstance(each, str) else each)
            if not messages or messages[-1]["role"] == "assistant" or not messages[-1]["content"].strip():
                raise ValueError("it must end with something for the assistant to answer")
            encoded.append(template.encode_prompt(messages))
        except ValueError as error:
            raise ValueError(f"prompt {number}: {error}") from None
    return Prompts(encoded, new_tokens, (*end_ids, template.end_id))


def _with_cache(config: RunConfig, prompts: Prompts) -> RunConfig:
    needed, most = prompts.length + prompts.new_tokens, family_of(config).max_length(config)
    if needed > (config.cache_length or most):
        room = (
            f"cache_length is {config.cache_length}" if config.cache_length else f"the model's holds {most}"
        )
        raise ValueError(
            f"a prompt of {prompts.length} tokens and {prompts.new_tokens} new ones need a cache of "
            f"{needed}, but {room}"
        )
    return config.with_defaults(cache_length=min(math.ceil(needed / _CACHE_STEP) * _CACHE_STEP, most))


class _Draft:
    """A prompt's new text. A token's spelling depends on its neighbours, so all are decoded together."""

    def __init__(self, tokenizer: Tokenizer, prompt: np.ndarray, asked: Prompts) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._asked = asked
        self._prompt_text = tokenizer.decode(prompt)
        self.tokens: list[int] = []
        self.text = ""
        self.ended = False

    def add(self, token: int) -> str:
        """Add a token, and return the text that is newly certain."""
        self.ended = token in self._asked.end_ids
        if not self.ended:
            self.tokens.append(token)
        whole = self._tokenizer.decode([*self._prompt, *self.tokens])
        if not self.ended and len(self.tokens) < self._asked.new_tokens:
            whole = whole.rstrip("\ufffd")  # a character's first bytes wait for the rest
        part = whole[len(self._prompt_text) + len(self.text) :]
        self.text += part
        return part
