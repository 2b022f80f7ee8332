"""The reader for conversations, and for instructions with their answers, which are short conversations."""

import ast
import itertools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ipujax.data.files import note, split_files
from ipujax.data.tables import columns
from ipujax.data.tables.cells import QUOTED
from ipujax.data.tables.table import Table, read_table
from ipujax.data.text.label_files import label_files
from ipujax.data.text.plain_tables import TEXT_SUFFIXES, is_table
from ipujax.reading import PathLike, decoding, place

Message = dict[str, Any]  #: a `role`, its `content`, and whatever else a chat template may read

MAX_TURNS = 1000  # Each answer is rendered with all that comes before it.

_TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_ANSWERS = ("output", "response", "completion", "solution", "answer", "outputs", "targets")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
#: Every name that shows a row to be the header of a table of conversations.
CONVERSATION_NAMES = (*_TURNS, *_QUESTIONS, *_ANSWERS)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_LIST = re.compile(r"""\s*\[\s*[{"']""")
_LIST_OF_TURNS = re.compile(r"""(?s)\s*\[\s*\{.*?(?<!\w)(role|from)["']\s*:""")
_LIST_WITH_ANSWER = re.compile(r"""(?s)\s*\[\s*\{.*?["']role["']\s*:\s*["']assistant["']""")
# A string, or the end of a turn or of a list, and any bare space between it and the next item.
_ITEM_END = re.compile(rf"""({QUOTED.pattern}|[\]}}])(\s++(?=["'\[{{]))?""")


class Conversation(NamedTuple):
    """Messages as a chat template takes them, with the file and line that they came from."""

    messages: list[Message]
    answers: list[int]  #: the places of the messages that a model should learn to write
    tools: list[Any] | None
    path: Path
    line: int

    @property
    def text(self) -> str:
        """What is said, with a blank line between the turns."""
        return "\n\n".join(message["content"] for message in self.messages)


class Layout(NamedTuple):
    """The columns of a table of conversations. Without an `answer`, `question` holds all the turns."""

    question: str
    answer: str | None = None


def read_conversations(
    path: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    *,
    encoding: str | None = None,
) -> dict[str, list[Conversation]]:
    """Return the conversations of each split. One without an answer is left out, with a warning.

    Args:
        text_column, label_column: the columns of the questions and of the answers, or of all the turns
            alone. By default their names decide.
    """
    splits: dict[str, list[Conversation]] = {}
    for split, files in split_files(path, TEXT_SUFFIXES).items():
        for file in files:
            with decoding(encoding):
                table = read_table(file, (*CONVERSATION_NAMES, text_column, label_column), keep_spaces=True)
            layout = layout_of(table, text_column, label_column)
            if found := layout and conversations_in(table, layout):
                splits.setdefault(split, []).extend(found)
            elif split == "train":
                raise table.header_error(
                    "has no answers: give it 'messages', or 'instruction' and 'output', or name the columns "
                    "of questions and answers with text_column and label_column"
                )
            else:
                note(file, "has no answers, so it is not scored")
    return splits


def holds_conversations(path: PathLike, text_column: str | None, label_column: str | None) -> bool:
    """Return whether a decoder's data is conversations. A chosen column of plain texts is not."""
    file = split_files(path, TEXT_SUFFIXES, without=label_files(path))["train"][0]
    names = (*CONVERSATION_NAMES, text_column)
    if label_column or not is_table(file, names):
        return bool(label_column)
    table = read_table(file, (*names, *columns.USUAL_NAMES))
    if text_column:
        return has_turns(table, table.named(text_column))
    return layout_of(table) is not None


def layout_of(table: Table, text_column: str | None = None, label_column: str | None = None) -> Layout | None:
    """Return the columns that hold a table's conversations, or None if it has none."""
    question, answer = table.find(_QUESTIONS, text_column), table.find(_ANSWERS, label_column)
    lists = [
        name for name in ([question] if text_column else table.columns) if name and has_turns(table, name)
    ]
    if not label_column and (named := [name for name in lists if name in _TURNS]):
        return Layout(named[0])
    if question and answer and question != answer:
        return Layout(question, answer)
    return Layout(lists[0]) if len(lists) == 1 else None


def has_turns(table: Table, name: str) -> bool:
    """Return whether a column holds lists of turns, as half of its first cells show."""
    cells = list(itertools.islice(filter(None, table.columns[name]), 100))
    pattern = _LIST if name in _TURNS else _LIST_OF_TURNS
    return sum(bool(pattern.match(cell)) for cell in cells) >= max(len(cells) / 2, 1)


def conversations_in(table: Table, layout: Layout) -> list[Conversation]:
    """Return the conversations in a table's rows, but for those without an answer."""
    is_listed = layout.answer is None or has_turns(table, layout.question)
    context = None if is_listed else table.find([name for name in _CONTEXTS if name not in layout])
    # The answer to a plain question may be JSON to learn, with a key such as "role".
    listed_answer = _LIST_OF_TURNS if is_listed else _LIST_WITH_ANSWER
    system, history, tools = table.find(_SYSTEMS), table.find(["history"]), table.find(["tools"])
    used = (system, history, tools, layout.question, context, layout.answer)
    columns.note_unused(table, [name for name in used if name])

    def conversation(row: int) -> Conversation:
        def cell(name: str | None) -> str:
            return table.columns[name][row] if name and table.columns[name][row].strip() else ""

        turns = _earlier_turns(_parsed(cell(history), "history"))
        if is_listed:
            turns += _parsed(cell(layout.question), layout.question)
        else:
            asked = "\n\n".join(filter(None, [cell(layout.question), cell(context)]))
            turns.append({"role": "user", "content": asked})
        given = len(turns) if is_listed and layout.answer else 0  # a prompt's turns are only context
        if listed_answer.match(cell(layout.answer)):
            turns += _parsed(cell(layout.answer), layout.answer)
        elif layout.answer:
            turns.append({"role": "assistant", "content": cell(layout.answer)})
        messages = as_messages(turns)
        if cell(system) and messages and messages[0]["role"] != "system":
            messages, given = [{"role": "system", "content": cell(system)}, *messages], given + 1
        answers = [at for at in range(max(given, 1), len(messages)) if _is_answer(messages[at])]
        if answers and not any(each["content"].strip() for each in messages if each["role"] == "user"):
            raise ValueError(f"{layout.question!r} has no question to answer; add one or delete the row")
        return Conversation(
            messages, answers, _parsed(cell(tools), "tools") or None, table.path, table.lines[row]
        )

    found = []
    for row in range(len(table.lines)):
        try:
            found.append(conversation(row))
        except ValueError as error:
            raise table.error(row, str(error)) from None
    unanswered = [each.line for each in found if not each.answers]
    if 0 < len(unanswered) < len(found):
        cause = f"has no answer. Such rows are left out: {len(unanswered):,} of {len(found):,}"
        note(place(table.path, unanswered[0]), cause)
    return [each for each in found if each.answers]


def _parsed(cell: str, name: str | None) -> list[Any]:
    """Return the list in a cell. It is JSON, or as Python prints it, which is what pandas saves in a CSV."""
    for parse in (json.loads, _python_value):
        try:
            if isinstance(items := parse(cell.strip() or "[]"), list):
                return items
        except (ValueError, TypeError, SyntaxError, RecursionError):
            continue
    raise ValueError(f"{name!r} must be a JSON list, not {cell[:40]!r}; save the table as JSON Lines")


def _python_value(text: str) -> Any:
    """Parse a literal. NumPy prints no commas between items, and Python would join such strings into one."""
    return ast.literal_eval(_ITEM_END.sub(lambda end: f"{end[1]}," if end[2] else end[1], text))


def _earlier_turns(history: list[Any]) -> list[Any]:
    """Return the turns of a history, which may list them in pairs of a question and its answer."""
    return [turn for item in history for turn in (item if isinstance(item, list | tuple) else [item])]


def as_messages(turns: list[Any]) -> list[Message]:
    """Return turns with the usual keys and roles. Bare texts are the user's and the assistant's in turn."""
    if len(turns) > MAX_TURNS:
        raise ValueError(f"the conversation has {len(turns):,} turns, and the limit is {MAX_TURNS:,}")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        if isinstance(turn, str):
            is_asked = bool(messages) and messages[-1]["role"] == "user"
            turn = {"role": "assistant" if is_asked else "user", "content": turn}
        try:
            messages.append(_message(turn))
        except ValueError as error:
            raise ValueError(f"turn {number} {error}") from None
    return messages


def _message(turn: Any) -> Message:
    # In Parquet every turn has every key.
    rest = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if role is None or (content is None and not rest.get("tool_calls")):
        raise ValueError("must have a 'role' and a 'content', or a 'from' and a 'value'")
    if (usual := _ROLES.get(str(role).strip().lower())) is None:
        raise ValueError(f"has the role {str(role)[:40]!r}, which is not system, user, assistant or tool")
    parts = content if isinstance(content, list) else ["" if content is None else content]
    return {"role": usual, "content": "".join(map(_text, parts))} | rest


def _text(part: Any) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case int() | float() if part == part:
            return json.dumps(part)
    raise ValueError(f"must hold text, not {str(part)[:40]!r}")


def _is_answer(message: Message) -> bool:
    """Return whether a message is to be learned. OpenAI's files mark one that is not with a weight of 0."""
    says_something = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and says_something and message.get("weight") != 0
