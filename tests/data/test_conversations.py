"""Conversations in each layout, and the tokens that a chat template gives them."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data.tokenizer_samples import write_byte_level

from ipujax import data
from ipujax.data.text.conversations import holds_conversations

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASKED, ANSWER = "Is it hot?\n\nthe kettle", "It is hot,\n  très"
TURNS = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]
LONG = [
    {"role": "system", "content": "Be brief."},
    *TURNS,
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes."},
]
LAYOUTS = {
    "messages": {"messages": TURNS},
    "parts": {"messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in TURNS]},
    "sharegpt": {
        "id": 7,
        "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}],
    },
    "bare": {"dialog": [ASKED, ANSWER]},
    "alpaca": {"instruction": "Is it hot?", "input": "the kettle", "output": ANSWER},
    "dolly": {"instruction": "Is it hot?", "context": "the kettle", "response": ANSWER},
    "completion": {"prompt": ASKED, "completion": ANSWER},
    "listed": {"prompt": TURNS[:1], "completion": TURNS[1:]},
    "mixed": {"prompt": ASKED, "completion": TURNS[1:]},
    "question": {"Question": ASKED, "Answer": ANSWER},
}
TAGGED = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# It moves the system's message to the last question, and has no token of its own to end a turn.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}"
    "{{ m.content }}]{% else %}{{ m.content | trim }};{% endif %}{% endfor %}"
)


def write(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":  # with lists as pandas writes them
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([records[0].keys(), *(record.values() for record in records)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokenizer_with(folder, template):
    settings = {"chat_template": template, "tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>"}
    (write_byte_level(folder) / "tokenizer_config.json").write_text(json.dumps(settings))
    return data.Tokenizer.load(folder)


def learned(tmp_path, template, record):
    """Each sequence's text, with the runs of tokens that have a loss in brackets."""
    tokenizer = tokenizer_with(tmp_path / "model", template)
    conversations = data.read_conversations(write(tmp_path / "chats.jsonl", [record]))["train"]
    texts = []
    for _, tokens, is_answer in data.ChatTemplate(tokenizer, [2]).dialogues(conversations):
        runs = map(tokenizer.decode, np.split(tokens, np.flatnonzero(np.diff(is_answer)) + 1))
        texts.append("".join(f"«{run}»" if at % 2 else run for at, run in enumerate(runs)))
    return texts


@pytest.mark.parametrize("suffix", ["json", "jsonl", "parquet", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_messages(tmp_path, layout, suffix):
    path = write(tmp_path / f"chats.{suffix}", [LAYOUTS[layout]] * 2)
    assert holds_conversations(path, None, None)
    assert [(x.messages, x.answers) for x in data.read_conversations(path)["train"]] == [(TURNS, [1])] * 2


@pytest.mark.parametrize("turns", [LONG[1:], [turn["content"] for turn in LONG[1:]]])
def test_lists_as_numpy_prints_them_keep_their_turns_apart(tmp_path, turns):
    path = write(tmp_path / "chats.csv", [{"dialog": np.array(turns, object)}])
    assert data.read_conversations(path)["train"][0].messages == LONG[1:]


@pytest.mark.parametrize("history", [[(ASKED, ANSWER)], np.array([[ASKED, ANSWER]])])
def test_a_history_may_be_tuples_or_an_array(tmp_path, history):
    path = write(tmp_path / "chats.csv", [{"history": history, "prompt": "Sure?", "response": "Yes."}])
    assert data.read_conversations(path)["train"][0].messages == LONG[1:]


def test_systems_histories_and_weights_decide_what_is_learned(tmp_path):
    def read(record, *columns):
        [found] = data.read_conversations(write(tmp_path / "a.jsonl", [record]), *columns)["train"]
        return [message["content"] for message in found.messages], found.answers

    said = [message["content"] for message in LONG]
    earlier = {"system": "Be brief.", "history": [[ASKED, ANSWER]]}
    assert read(earlier | {"instruction": "Sure?", "input": "", "output": "Yes."}) == (said, [2, 4])
    assert read({"prompt": LONG[:4], "completion": "Yes."}) == (said, [4])
    assert read({"messages": [*LONG[:2], LONG[2] | {"weight": 0}, *LONG[3:]]}) == (said, [4])
    assert read({"prompt": "Who?", "output": [{"role": "cook"}]}) == (["Who?", '[{"role": "cook"}]'], [1])
    assert read({"en": "two", "digit": 2}, "en", "digit") == (["two", "2"], [1])


def test_a_language_model_reads_what_is_said_unless_there_is_a_column_of_text(tmp_path):
    for layout in ("alpaca", "sharegpt"):
        path = write(tmp_path / "a.json", [LAYOUTS[layout]])
        assert data.read_documents(path)["train"] == [f"{ASKED}\n\n{ANSWER}"]
    path = write(tmp_path / "a.json", [LAYOUTS["alpaca"] | {"text": "all of it"}])
    with pytest.warns(UserWarning, match="not 'instruction'"):
        assert data.read_documents(path)["train"] == ["all of it"]
    assert holds_conversations(path, None, None) and not holds_conversations(path, "text", None)


@pytest.mark.parametrize(
    ("layout", "bad", "cause"),
    [
        (
            "messages",
            {"messages": [TURNS[0], {"role": "chef", "content": "a"}]},
            "turn 2 has the role 'chef'",
        ),
        ("messages", {"messages": [{"role": "user"}]}, "turn 1 must have a 'role' and a 'content'"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must hold text"),
        ("messages", {"messages": "hello"}, "must be a JSON list"),
        ("messages", {"messages": TURNS * 501}, "1,002 turns, and the limit is 1,000"),
        ("completion", {"prompt": " ", "completion": "a"}, "'prompt' has no question"),
    ],
)
def test_a_bad_row_gets_its_line(tmp_path, layout, bad, cause):
    path = write(tmp_path / "chats.jsonl", [LAYOUTS[layout], bad, LAYOUTS[layout]])
    with pytest.raises(data.DataError, match=f"chats.jsonl, line 2: .*{cause}"):
        data.read_conversations(path)


def test_rows_and_test_files_without_answers_are_named(tmp_path):
    write(tmp_path / "train.jsonl", [LAYOUTS["completion"], {"prompt": "a", "completion": ""}])
    write(tmp_path / "test.jsonl", [{"prompt": "a"}])
    with pytest.warns(UserWarning) as caught:
        assert {name: len(part) for name, part in data.read_conversations(tmp_path).items()} == {"train": 1}
    assert "train.jsonl, line 2: has no answer" in str(caught[0].message)
    assert "not scored" in str(caught[1].message)
    with pytest.raises(data.DataError, match="has no answers"):
        data.read_conversations(tmp_path / "test.jsonl")


def test_the_loss_is_on_each_answer_and_the_token_that_ends_it(tmp_path):
    assert learned(tmp_path, TAGGED, {"messages": LONG}) == [
        f"<s>system\nBe brief.</s>\n<s>user\n{ASKED}</s>\n<s>assistant\n«{ANSWER}</s>»\n"
        "<s>user\nSure?</s>\n<s>assistant\n«Yes.</s>»"
    ]
    assert learned(tmp_path, None, {"messages": TURNS}) == [
        f"<s>User:\n{ASKED}\n\nAssistant:\n«{ANSWER}</s>»"
    ]


def test_each_answer_follows_the_prompt_that_generation_would_give_it(tmp_path):
    assert learned(tmp_path, MOVING, {"messages": LONG}) == [
        f"[Be brief.{ASKED}]«{ANSWER};</s>»",
        f"[{ASKED}]{ANSWER};[Be brief.Sure?]«Yes.;</s>»",
    ]


def test_an_answer_that_the_template_drops_or_refuses_gets_its_line(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "boil", "arguments": {"é": 1}}}]}
    calling = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
    )
    record = {"messages": [TURNS[0], call]}
    assert learned(tmp_path, calling, record) == [
        f"{ASKED}</s>«{json.dumps(call['tool_calls'], ensure_ascii=False)}</s>»"
    ]
    with pytest.raises(
        data.DataError, match="line 1: the chat template leaves out some of the answer in turn 2"
    ):
        learned(tmp_path, TAGGED, record)
    with pytest.raises(data.DataError, match=r"line 1: .* leaves out"):
        learned(tmp_path, TAGGED.replace("m.content", "m.content.split(',')[-1]"), {"messages": TURNS})
    strict = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + TAGGED
    with pytest.raises(data.DataError, match="line 1: the chat template failed: No system"):
        learned(tmp_path, strict, {"messages": LONG})


@pytest.mark.parametrize(
    "template", ["{{ raise_exception.__globals__.keys() }}", "{{ messages.pop() }}", "{% if"]
)
def test_a_template_cannot_reach_python_or_change_the_messages(tmp_path, template):
    with pytest.raises(ValueError, match="the chat template failed"):
        data.ChatTemplate(tokenizer_with(tmp_path, template), [2])


@pytest.mark.transformers
@pytest.mark.parametrize(
    "name", ["tagged", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.network)]
)
def test_the_tokens_are_those_of_transformers(tmp_path, name):
    transformers = pytest.importorskip("transformers")
    if name == "tagged":
        tokenizer_with(tmp_path, [{"name": "default", "template": TAGGED}]).save(name := tmp_path / "saved")
    theirs, ours = transformers.AutoTokenizer.from_pretrained(name), data.Tokenizer.load(name)
    template = data.ChatTemplate(ours, [])
    for messages in (TURNS, LONG):
        prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        assert template.encode_prompt(messages[:-1]).tolist() == prompt
        conversations = data.read_conversations(write(tmp_path / "chats.jsonl", [{"messages": messages}]))
        [dialogue] = template.dialogues(conversations["train"])
        is_tagged = template.source == TAGGED
        whole = theirs.apply_chat_template(messages, return_assistant_tokens_mask=is_tagged)
        assert dialogue.tokens.tolist() == whole["input_ids"][:-1]  # which is a line end
        assert dialogue.is_answer[len(prompt) :].all() and not dialogue.is_answer[len(prompt) - 1]
        assert not is_tagged or dialogue.is_answer.tolist() == whole["assistant_masks"][:-1]
