"""A tiny decoder learns to answer, with the loss on the answers alone."""

import json
import shutil

import jax
import numpy as np
import pytest
from train.samples import SMALL, assert_same_run, logged, small_system

from ipujax import data, models
from ipujax.cli import main
from ipujax.train import RunConfig, generate, train
from ipujax.train.loading import load
from ipujax.train.tasks.duplicates import same_conversations

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]
TINY = SMALL | dict(model="llama-7b", layers=2, hidden=32, heads=2, vocab_size=96, holdout=0)
TEMPLATE = "{% for m in messages %}{{ m.content }}<pad>{% endfor %}"


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in chats))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    chats = [[f"after {WORDS[i]}", WORDS[i + 1], "and then", WORDS[i + 2]] for i in range(5)] * 2
    keys = dict(steps=200, learning_rate=0.003, batch_size=5)
    config = RunConfig(data=write_chats(folder / "chats.jsonl", chats), **keys, **TINY)
    return train(config, folder / "run", progress=False)


def test_a_model_answers_in_the_template_that_it_learned_and_stops(run, capsys):
    assert run.config.task == "chat" and any("no chat template" in note for note in run.notes)
    assert "Assistant:" in data.Tokenizer.load(run.directory / "export").chat_template
    assert main(["generate", str(run.directory), "--text", "after two", "--text", "after five"]) == 0
    assert capsys.readouterr().out.strip() == "three\n\nsix"
    with pytest.raises(ValueError, match="prompt 1: it must end with something for the assistant to answer"):
        generate(run.directory, [["after two", "three"]])


@pytest.mark.slow
def test_a_template_of_the_checkpoint_gives_the_loss_and_the_end_of_a_turn(run, tmp_path):
    folder = shutil.copytree(run.directory / "export", tmp_path / "model")
    (folder / "ipujax.json").unlink()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer, model = data.Tokenizer.load(folder), models.Decoder(models.load_decoder_config(folder))
    shapes = jax.eval_shape(model.init, jax.random.key(0), {"tokens": np.zeros((1, 4), int)})["params"]
    params = {"params": models.load_decoder_params(folder, shapes)}
    chats = [["after one", "two three", "and then", "four"], ["six", "seven"]]
    losses = []
    for turns in chats:
        parts = tokenizer.encode(f"{turn}<pad>" for turn in turns)
        ids, is_answer = (
            np.concatenate(parts),
            np.repeat(np.arange(len(parts)) % 2, list(map(len, parts))) > 0,
        )
        scores = jax.nn.log_softmax(jax.jit(model.apply)(params, {"tokens": ids[None]})[0])
        losses += list(-np.asarray(scores)[np.arange(len(ids) - 1), ids[1:]][is_answer[1:]])

    config = RunConfig(pretrained=folder, data=write_chats(tmp_path / "a.jsonl", chats), holdout=0, **SMALL)
    tuned = train(
        config.replace(steps=150, learning_rate=0.003, batch_size=2), tmp_path / "run", progress=False
    )
    assert logged(tuned.directory)[0][1] == pytest.approx(np.mean(losses), rel=1e-4)
    assert models.load_end_ids(tuned.directory / "export") == (tokenizer.pad_id,)
    [answer] = generate(tuned.directory, [chats[0][:3]]).generations
    assert (answer.text, answer.ended) == ("four", True)


@pytest.mark.slow
def test_float16_over_stages_and_replicas_resumes_bit_for_bit(run, tmp_path):
    layout = dict(system=small_system(4), stages=("layer_1",), replicas=2, micro_batches=2, batch_size=4)
    keys = dict(precision="float16", learning_rate=0.01, steps=5, checkpoint_every=3)
    config = RunConfig(data=run.config.data, **TINY | layout | keys)
    whole = train(config, tmp_path / "whole", progress=False)
    shutil.copytree(
        whole.directory, tmp_path / "parts", ignore=shutil.ignore_patterns("5", "export", "result.json")
    )
    assert train(config, tmp_path / "parts", resume=True, progress=False).metrics["measured_steps"] == 2
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    losses = [loss for _, loss in logged(whole.directory)]
    assert len(whole.report.stage_ipus) == 2 and losses[-1] < losses[0]


@pytest.mark.parametrize("length", [9, 16, None])
def test_every_token_of_a_long_answer_is_a_label_once(tmp_path, length):
    answer = " ".join(WORDS * 4)
    path = write_chats(tmp_path / "a.jsonl", [["a", "b"], ["count " * 30, answer]])
    [dataset] = load(RunConfig(data=path, sequence_length=length, packing=False, **TINY))
    rows = [dataset.fixed_rows(np.array([item])) for item in dataset.splits["train"]]
    labels = np.concatenate([row["labels"][row["weights"] > 0] for row in rows])
    assert dataset.tokenizer.decode(labels) == f"b</s>{answer}</s>"
    assert any("overlapping windows" in note for note in dataset.notes) == bool(length)
    assert length != 16 or "a.jsonl, line 2" in " ".join(dataset.notes)


def test_conversations_that_give_each_other_away_stay_together(tmp_path):
    essay = "The kettle boils. " * 5
    related = [
        [["Hi", "Hello", "Tea?", "Yes"], ["Hi", "Hello", "tea", "No", "Milk?", "No"]],
        [["Why?", "So", "And?", "Thus"], ["why", "Because", "Oh", "Yes"]],
        [["a", "b", "Sugar?", "Two lumps"], ["c", "d", "Sugar?", "Two lumps"]],
        [["Describe it", essay], ["Tell me of it", essay]],
    ]
    others = [["Hi", "Hello", f"Is {i} odd?", "Yes"] for i in range(30)]
    path = write_chats(tmp_path / "a.jsonl", [*(chat for pair in related for chat in pair), *others])
    groups = same_conversations(data.read_conversations(path)["train"], by_parts=True)
    assert (groups[:8:2] == groups[1:8:2]).all() and len(set(groups)) == 4 + 30


def test_the_vocabulary_and_the_training_rows_lack_what_is_held_out(tmp_path):
    chats = [
        [f"Name {chr(0x4E00 + i)}", answer] for i in range(20) for answer in ("It is Chinese", "A letter")
    ]
    [dataset] = load(RunConfig(data=write_chats(tmp_path / "a.jsonl", chats), **TINY | {"holdout": 0.2}))
    unknown = {
        name: [dataset.tokenizer.unknown_id in dataset.sequences[item] for item in items]
        for name, items in dataset.splits.items()
    }
    assert unknown == {"train": [False] * 32, "test": [True] * 8}


@pytest.mark.parametrize("patience", [None, 2])
def test_patience_scores_the_same_test_file(tmp_path, patience):
    write_chats(tmp_path / "train.jsonl", [[word, "Yes", f"Is {word} odd?", "No"] for word in WORDS])
    write_chats(tmp_path / "test.jsonl", [[word, "Yes", "Why?", "So"] for word in WORDS[:2]])
    [dataset] = load(RunConfig(data=tmp_path, patience=patience, **TINY))
    assert len(dataset.splits["test"]) == 2 and sum(map(len, dataset.splits.values())) == 9
