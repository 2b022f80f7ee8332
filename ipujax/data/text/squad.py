"""The reader for SQuAD's JSON, versions 1.1 and 2.0, and for its flat form with one question a record."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ipujax.data.files import RECORD_SUFFIXES, note, split_files, suffix_of
from ipujax.data.tables.records import json_values, parquet_records
from ipujax.reading import DataError, PathLike, decoding, read_text

_KINDS = {str: "text", list: "a list"}
_Values = list[tuple[int, Any]]  # each with its line


class Question(NamedTuple):
    """A question on a context. `answers` are (first character, text), or empty if it has none."""

    id: str
    question: str
    context: str
    answers: tuple[tuple[int, str], ...] = ()


def read_questions(
    path: PathLike, *, labelled: bool = True, encoding: str | None = None
) -> dict[str, list[Question]]:
    """Return the questions of each split. With `labelled=False`, for prediction, answers are not read."""
    splits: dict[str, list[Question]] = {}
    with decoding(encoding):
        for name, files in split_files(path, RECORD_SUFFIXES).items():
            for file in files:
                is_parquet = suffix_of(file) == ".parquet"
                text = "" if is_parquet else read_text(file)
                values = parquet_records(file) if is_parquet else json_values(file, text)
                if labelled and name != "train" and not _has_answers(values):
                    note(file, "has no answers, so it is not scored")
                else:
                    splits.setdefault(name, []).extend(_read(file, text, values, labelled))
    return splits


def _has_answers(values: _Values) -> bool:
    """Return False for a test file whose answers are withheld. `_read` explains a broken one."""
    try:
        records = (record for _, value in values for _, _, record in _records(value))
        return any(
            record.get("is_impossible") or (record.get("answers") and _answers(record, ""))
            for record in records
        )
    except (ValueError, AttributeError):
        return True


def _read(path: Path, text: str, values: _Values, labelled: bool) -> list[Question]:
    questions = []
    for line, value in values:
        record = None  # the one at fault, if any is
        try:
            for where, context, record in _records(value):
                questions.append(_question(record, context, where, len(questions), labelled))
                record = None
        except ValueError as error:
            raise DataError(path, str(error), line if len(values) > 1 else _line(text, record)) from None
    if not questions:
        raise DataError(path, "has no questions")
    return questions


def _line(text: str, record: Any) -> int | None:
    """Return the line of a question's id. A SQuAD file is often one line, so causes also give a path."""
    name = record.get("id") if isinstance(record, dict) else None
    found = re.search(rf'"id"\s*:\s*{re.escape(json.dumps(name))}\s*[,}}]', text)
    return text.count("\n", 0, found.start()) + 1 if found and name is not None else None


def _question(record: Any, context: str, where: str, number: int, labelled: bool) -> Question:
    question = _field(record, "question", str, where).strip()
    if not question or not context.strip():
        raise ValueError(f"{where} has an empty {'context' if question else 'question'}")
    name, answers = str(record.get("id", number)), _answers(record, where) if labelled else ()
    if not _are_in(context, answers):
        # macOS may have split accents from their letters since the characters were counted.
        composed = unicodedata.normalize("NFC", context)
        composed_answers = tuple((start, unicodedata.normalize("NFC", text)) for start, text in answers)
        if _are_in(composed, composed_answers):
            context, answers = composed, composed_answers
    answers = tuple(_placed(context, start, text) for start, text in answers)
    for start, text in answers:
        if not text.strip() or not context.startswith(text, start):
            there = context[start : start + len(text)]
            cause = f"the answer is {text!r}, but at character {start} the context has {there!r}"
            raise ValueError(f"{where} (id {name}): {cause}")
    return Question(name, question, context, answers)


def _are_in(context: str, answers: tuple[tuple[int, str], ...]) -> bool:
    return all(context.startswith(text, start) for start, text in answers)


def _placed(context: str, start: int, text: str) -> tuple[int, str]:
    """Mend an answer whose text or whose start, but not both, takes in the space before its words."""
    if context.startswith(text, start):
        return start, text
    after_space = len(context) - len(context[start:].lstrip())
    return (after_space, text.strip()) if context.startswith(text.strip(), after_space) else (start, text)


def _field(record: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f"{where} has no {key!r}")
    if type(record[key]) is not kind:
        raise ValueError(f"{key!r} in {where} must be {_KINDS[kind]}, not {str(record[key])[:40]!r}")
    return record[key]


def _records(value: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the place, the context and the record of each question."""
    if isinstance(value, dict) and "data" in value:
        items = [(f"data[{i}]", item) for i, item in enumerate(_field(value, "data", list, "the file"))]
    elif isinstance(value, list):
        items = [(f"item {i}", item) for i, item in enumerate(value)]
    else:
        items = [("the record", value)]
    for where, item in items:
        if isinstance(item, dict) and "question" in item:
            yield where, _field(item, "context", str, where), item
            continue
        for j, paragraph in enumerate(_field(item, "paragraphs", list, where)):
            place = f"{where}.paragraphs[{j}]"
            for k, record in enumerate(_field(paragraph, "qas", list, place)):
                yield f"{place}.qas[{k}]", _field(paragraph, "context", str, place), record


def _answers(record: dict[str, Any], where: str) -> tuple[tuple[int, str], ...]:
    if record.get("is_impossible") is True:
        return ()
    if isinstance(columns := record.get("answers"), dict):
        texts, starts = _field(columns, "text", list, where), _field(columns, "answer_start", list, where)
        if len(texts) != len(starts):
            raise ValueError(f"{where} has {len(texts)} answer texts but {len(starts)} starts")
        answers = [{"text": text, "answer_start": start} for text, start in zip(texts, starts)]
    else:
        answers = _field(record, "answers", list, where)
    found = []
    for answer in answers:
        text, start = _field(answer, "text", str, where), answer.get("answer_start")
        if not (digits := re.fullmatch(r"(\d{1,9})(\.0)?", str(start))):
            raise ValueError(f"'answer_start' in {where} must be a whole number from 0, not {start!r}")
        found.append((int(digits[1]), text))
    return tuple(found)
