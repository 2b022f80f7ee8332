"""Learning to answer: a decoder reads conversations in its chat template, and the loss is on the answers."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ipujax import data
from ipujax.data.text.rows import Batch, Ragged
from ipujax.data.tokenizers.chat import ChatTemplate, Dialogue
from ipujax.reading import place
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Dataset, Fitted, Names, Source
from ipujax.train.tasks.duplicates import same_conversations
from ipujax.train.tasks.holdout import Splits, is_split_at_random
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.text.base import joined, length_words, max_length, numbered, source_of, with_length
from ipujax.train.tasks.text.clm import DecoderTask, Passages, end_ids

_PLAIN_NOTE = "The model has no chat template, so a plain one is used, and saved with the export."
_ROLE_WORDS = "System:\n\n\nUser:\n\n\nAssistant:\n"  # of the plain template, for a vocabulary that is built


@register
class Chat(DecoderTask):
    """The task `chat`."""

    name = "chat"
    keys = (*DecoderTask.keys, "label_column")
    converses = True

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        columns = config.text_column, config.label_column
        splits = data.read_conversations(self.data_path(config), *columns, encoding=config.encoding)
        return source_of(config, splits)

    def groups(self, source: Source) -> np.ndarray:
        return same_conversations(source.items, by_parts=is_split_at_random(source.config, source.splits))

    def texts_of(self, source: Source, items: np.ndarray) -> list[str]:
        return [text for item in items for text in (_ROLE_WORDS, source.items[item].text)]

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        tokenizer = fitted.tokenizer
        template = ChatTemplate(tokenizer, end_ids(source.config, tokenizer))
        dialogues = {
            name: list(template.dialogues([source.items[item] for item in items]))
            for name, items in splits.items()
        }
        longest = max(len(dialogue.tokens) for dialogue in joined(dialogues))
        config = self.resolve(with_length(source.config, longest - 1))
        length = config.need("sequence_length")
        windows = {
            name: [window for dialogue in members for window in _windows(dialogue, length)]
            for name, members in dialogues.items()
        }
        notes = [] if tokenizer.chat_template else [_PLAIN_NOTE]
        return Dialogues(
            config=config,
            splits=numbered(windows),
            notes=notes + _window_notes(config, joined(dialogues)),
            tokenizer=tokenizer,
            sequences=Ragged.of(window.tokens for window in joined(windows)),
            is_answer=Ragged.of((window.is_answer for window in joined(windows)), bool),
            template=template,
        )


def _windows(dialogue: Dialogue, length: int) -> Iterator[Dialogue]:
    """Yield parts that fit a row. Each token of an answer is a label in one, after half a row or more."""
    step = length // 2
    for start in range(0, max(len(dialogue.tokens) - 1 - length, 0) + step, step):
        part = slice(start, start + length + 1)
        is_answer = dialogue.is_answer[part].copy()
        is_answer[: length - step + 1 if start else 1] = False
        if is_answer.any():
            yield Dialogue(dialogue.conversation, dialogue.tokens[part], is_answer)


def _window_notes(config: RunConfig, dialogues: list[Dialogue]) -> list[str]:
    length = config.need("sequence_length")
    long = [each.conversation for each in dialogues if len(each.tokens) > length + 1]
    if not long:
        return []
    count = len(set(map(id, long)))  # A conversation may have a dialogue for each of its answers.
    return [
        f"Conversations that are longer than {length_words(config)}: {count:,}, such as "
        f"{place(long[0].path, long[0].line)}. They are read in overlapping windows, so no answer is cut, "
        "but its later tokens do not see how the conversation began."
    ]


@dataclasses.dataclass(kw_only=True, eq=False)
class Dialogues(Passages):
    """Conversations, in which only the tokens of answers have a weight."""

    is_answer: Ragged
    template: ChatTemplate

    def laid_out(self, members: Ragged, rng: np.random.Generator) -> Batch:
        rows = super().laid_out(members, rng)
        # The labels lie in the order of `members`, with padding only at the end of each row.
        rows["weights"][rows["weights"] > 0] = np.concatenate([self.is_answer[x][1:] for x in members.values])
        return rows

    def contents(self, count: int) -> tuple[np.ndarray, ...]:
        return *super().contents(count), self.is_answer.values[: self.is_answer.bounds[count]]

    def token_ids(self) -> dict[str, int]:
        """Have the export stop at the end of a turn, in `transformers` too."""
        stops = self.template.end_id in end_ids(self.config, self.tokenizer)
        return super().token_ids() | ({} if stops else {"eos": self.template.end_id})

    def save_tokenizer(self, folder: Path) -> None:
        chat_template = None if self.tokenizer.chat_template else self.template.source
        self.tokenizer.for_prompts().save(folder, max_length(self.config), chat_template=chat_template)
