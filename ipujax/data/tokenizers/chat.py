"""A checkpoint's chat template, which is a Jinja program from a stranger, and so runs in Jinja's sandbox."""

import datetime
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ipujax.data.text.conversations import Conversation, Message
from ipujax.data.tokenizers.tokenizer import Tokenizer
from ipujax.reading import DataError

# For a model without a template. The words in capitals are replaced by its own special tokens.
_PLAIN = (
    "{{ OPENING }}{% for message in messages %}"
    "{{ message.role | capitalize ~ ':\\n' ~ message.content }}"
    "{{ ENDING if message.role == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_PROBE = "8f3a61c0"  # an answer that no template holds
# Some templates state the date. With the real one, a run would see other data when it is resumed next day.
_TRAINING_DAY = datetime.datetime(2025, 1, 1)


class Dialogue(NamedTuple):
    """The tokens of a conversation, or of its beginning, as far as the end of an answer."""

    conversation: Conversation
    tokens: np.ndarray
    is_answer: np.ndarray  #: for each token


class ChatTemplate:
    """Turns messages into a decoder's text, as `apply_chat_template` does in `transformers`.

    Args:
        end_ids: the tokens at which the model's generation stops.

    Attributes:
        source: the tokenizer's template, or else a plain one.
        end_id: the token that ends the assistant's turn.
    """

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        special = {tokenizer.vocab[token]: token for token in tokenizer.special_ids}
        endings = [token for token in end_ids if 0 <= token < len(tokenizer)]
        opening = "".join(tokenizer.vocab[token] for token in tokenizer.opening)
        ending = next((tokenizer.vocab[token] for token in endings if token in tokenizer.special_ids), "")
        self._tokens = {"bos_token": opening, "eos_token": ending} | tokenizer.named_tokens
        plain = _PLAIN.replace("OPENING", _quoted(opening)).replace("ENDING", _quoted(ending))
        self.source = tokenizer.chat_template or plain

        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        after = self.render(probe).partition(_PROBE)[2]
        spelled = sorted(
            filter(after.__contains__, special), key=lambda token: (after.find(token), -len(token))
        )
        if not (spelled or endings):
            raise ValueError(
                "the model has no token to end an answer with: give its config.json an eos_token_id"
            )
        self.end_id = special[spelled[0]] if spelled else endings[0]

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: list[Any] | None = None,
        to_answer: bool = False,
        now: datetime.datetime = _TRAINING_DAY,
    ) -> str:
        """Return the text of some messages. With `to_answer`, it goes on to where the assistant speaks."""
        settings = dict(
            tools=tools, documents=None, add_generation_prompt=to_answer, strftime_now=now.strftime
        )
        try:
            return _compiled(self.source).render(messages=list(messages), **settings, **self._tokens)
        except Exception as error:  # A template can make Python raise anything.
            raise ValueError(f"the chat template failed: {str(error)[:300]}") from None

    def encode_prompt(self, messages: Sequence[Message]) -> np.ndarray:
        """Return the ids after which a model writes its answer to these messages."""
        return self._tokenizer.encode([self.render(messages, to_answer=True, now=datetime.datetime.now())])[0]

    def dialogues(self, conversations: Sequence[Conversation]) -> Iterator[Dialogue]:
        """Yield sequences that hold each answer once, after the very tokens that would prompt it.

        A conversation gives one, unless the template spells a turn differently once others follow it.
        """
        texts = (text for each in conversations for at in each.answers for text in self._exchange(each, at))
        encoded = self._tokenizer.encode_lazily(texts)
        for conversation in conversations:
            tokens, is_answer = np.zeros(0, np.int32), np.zeros(0, bool)
            for asked, answered in itertools.islice(zip(encoded, encoded), len(conversation.answers)):
                start = _shared_length(asked, answered)
                if _shared_length(tokens, answered[:start]) < len(tokens):
                    yield Dialogue(conversation, tokens, is_answer)
                    is_answer = is_answer[:0]
                ends = start + np.flatnonzero(answered[start:] == self.end_id)
                tokens = answered[: ends[-1] + 1] if len(ends) else np.append(answered, np.int32(self.end_id))
                is_answer = np.concatenate([is_answer, np.arange(len(is_answer), len(tokens)) >= start])
            yield Dialogue(conversation, tokens, is_answer)

    def _exchange(self, conversation: Conversation, at: int) -> tuple[str, str]:
        """Return the prompt for one of a conversation's answers, without that answer and with it."""
        messages, tools = conversation.messages, conversation.tools
        try:
            asked = self.render(messages[:at], tools=tools, to_answer=True)
            answered = self.render(messages[: at + 1], tools=tools)
            content = messages[at]["content"].strip()
            if not answered.startswith(asked) and content and content in answered:
                answered = asked + answered[answered.rindex(content) :]
            written = _unspaced(answered[len(asked) :]) if answered.startswith(asked) else ""
            if (
                _unspaced(content) not in _unspaced(answered)
                or not written
                or any(name not in written for name in _called(messages[at].get("tool_calls", ())))
            ):
                raise ValueError(f"the chat template leaves out some of the answer in turn {at + 1}")
        except ValueError as error:
            raise DataError(conversation.path, str(error), conversation.line) from None
        return asked, answered


def _called(calls: Any) -> Iterable[str]:
    """Yield the name of each function in a message's `tool_calls`."""
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        match call:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                yield _unspaced(name)
            case _:
                raise ValueError(
                    f"each of tool_calls must have the name of its function, not {str(call)[:40]!r}"
                )


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many tokens two sequences begin with alike."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> Any:
    """Compile a template with the settings, tags and functions that published ones are written for."""
    from jinja2 import ext, nodes, sandbox  # Slow to import, and most runs never need it.

    class Generation(ext.Extension):
        """Some templates put this tag around an answer. It adds nothing to the text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(source, globals={"raise_exception": raise_exception})
