"""A tiny decoder learns to count, and `generate` is held against whole passes of plain JAX."""

import collections
import json

import jax
import numpy as np
import pytest
from train.samples import SMALL, small_system

from ipujax import OutOfTileMemory, data, models
from ipujax.cli import main
from ipujax.train import RunConfig, decoding, estimate, generate, predict, train
from ipujax.train.inference import cached
from ipujax.train.inference.generation import _Draft
from ipujax.train.inference.token_choice import TokenChoice

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
PROMPTS = ["two", "one two three four five", "five six"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counting")
    (folder / "text.txt").write_text("\n\n".join(" ".join(WORDS[i % 6 :]) for i in range(60)))
    sizes = dict(layers=2, hidden=32, heads=2, vocab_size=96, sequence_length=16, holdout=0)
    config = RunConfig(
        model="llama-7b", data=folder / "text.txt", steps=60, learning_rate=0.02, **sizes, **SMALL
    )
    return train(config, folder / "run", progress=False)


def test_a_trained_decoder_goes_on_and_ends(run):
    parts = collections.defaultdict(list)
    result = generate(run.directory, PROMPTS, new_tokens=5, on_text=lambda i, part: parts[i].append(part))
    assert run.metrics["train_loss"] < np.log(2)
    assert [(x.text, x.ended) for x in result.generations] == [
        (" three four five six seven", False),
        (" six seven eight", True),
        (" seven eight", True),
    ]
    assert parts[2] == [" seven", " eight"]
    assert result.modeled_seconds_per_token == result.report.step_seconds < result.modeled_first_token_seconds


def test_chunks_turns_stages_and_shards_give_the_logits_of_whole_passes(run, monkeypatch):
    monkeypatch.setattr(cached, "_LONGEST_CHUNK", 3)
    export = run.directory / "export"
    layout = dict(system=small_system(4), stages=("layer_1",), shards=2, batch_size=2, micro_batches=2)
    work = decoding(RunConfig(pretrained=export, cache_length=8, schedule="continuous", **layout))
    params = models.load_decoder_params(export, work.params)
    ids = [np.arange(10, 10 + length) for length in (5, 1, 3)]
    plan = cached.plan_calls(work, work.fn, 5)
    assert plan.steps.chunk == 3 and plan.report.stage_ipus == (0, 2)

    whole = jax.jit(work.module.apply)({"params": params}, {"tokens": np.arange(10, 18)[None]})[0]
    seen = [len(x) for x in ids]
    found = cached.Prompts(ids, 3, ()).continued(work, plan.steps, params, lambda i, _: 10 + seen[i])
    for index, _, logits in found:
        np.testing.assert_allclose(logits, whole[seen[index] - 1], atol=1e-4)
        seen[index] += 1
    assert seen == [8, 4, 6]


@pytest.mark.slow
def test_float8_says_what_it_gains_and_changes(run):
    result = generate(run.directory, PROMPTS, precision="float8", system={"base": "c600", "tiles": 8})
    assert result.generations[2].text == " seven eight"
    found = result.float8
    assert found.float8.weight_bytes < 0.7 * found.float16.weight_bytes and found.reference == "float32"
    assert found.change.answers == sum(len(x.tokens) + 1 for x in result.generations)
    assert found.change.changed_answers == 0 < found.change.mean_change < 0.05


@pytest.mark.slow
def test_an_export_is_fine_tuned_further(run, tmp_path):
    config = RunConfig(pretrained=run.directory / "export", data=run.config.data, steps=1, sequence_length=16)
    again = train(config.replace(**SMALL), tmp_path, progress=False)
    assert (again.config.model, again.config.task) == ("decoder", "clm")
    assert again.metrics["test_perplexity"] < 2


def test_the_command_prints_text_and_then_times(run, capsys, tmp_path):
    arguments = ["generate", str(run.directory), "--new-tokens", "5", *(f"--text={x}" for x in PROMPTS)]
    assert main([*arguments, "--json", str(tmp_path / "out.json")]) == 0
    out, err = capsys.readouterr()
    written = json.loads((tmp_path / "out.json").read_text())
    assert out == "\n\n".join(x["prompt"] + x["text"] for x in written["generations"]) + "\n"
    assert "Modeled on 1 IPU" in err and "first token" in err and written["modeled_seconds_per_token"] > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"cache_length": 8, "new_tokens": 4},
            "6 tokens and 4 new ones need a cache of 10, but cache_length is 8",
        ),
        ({"new_tokens": 10**12}, "the model's holds 4096"),
        ({"cache_length": 5000}, "5,000, but the model has at most 4,096"),
        ({"new_tokens": 0}, "new_tokens must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": 0, "top_k": 3}, "cannot apply"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"top_k": 0}, "top_k must be"),
    ],
)
def test_wrong_use_is_explained(run, options, words):
    with pytest.raises(ValueError, match=words):
        generate(run.directory, PROMPTS, **options)


def test_other_commands_and_models_are_named(run):
    with pytest.raises(ValueError, match="ipujax generate"):
        predict(run.directory, ["one"])
    with pytest.raises(ValueError, match="sizes but no weights"):
        generate("llama-7b", "one")
    with pytest.raises(ValueError, match="not the directory of a training run"):
        generate(run.directory.with_name("slip"), "one")
    with pytest.raises(OutOfTileMemory, match="What would help"):
        generate(run.directory, "one", system={"tiles": 2, "tile_bytes": 4000}, offload=None)


def test_an_estimate_needs_only_a_config_json(tmp_path):
    settings = {
        "model_type": "gptj",
        "n_embd": 16,
        "n_head": 2,
        "n_layer": 1,
        "rotary_dim": 4,
        "vocab_size": 9,
    }
    (tmp_path / "config.json").write_text(json.dumps(settings))
    token = estimate(str(tmp_path), cache_length=8, **SMALL)
    assert token.fits and token.plan.update is None
    assert token.samples_per_second == 1 / token.step_seconds


@pytest.mark.parametrize(
    ("choice", "shares"),
    [
        (TokenChoice(), [0, 1, 0, 0]),
        (TokenChoice(temperature=1), [0.1, 0.4, 0.2, 0.3]),
        (TokenChoice(temperature=0.5), np.array([1, 16, 4, 9]) / 30),
        (TokenChoice(temperature=1e-320), [0, 1, 0, 0]),
        (TokenChoice(top_k=2), np.array([0, 4, 0, 3]) / 7),
        (TokenChoice(top_p=0.75), np.array([0, 4, 2, 3]) / 9),
    ],
)
def test_tokens_are_drawn_in_their_shares(choice, shares):
    rng, logits = np.random.default_rng(0), np.log([0.1, 0.4, 0.2, 0.3])
    drawn = np.bincount([choice(logits, rng) for _ in range(2000)], minlength=4) / 2000
    np.testing.assert_allclose(drawn, shares, atol=0.03)


def test_a_character_is_shown_only_when_whole(tmp_path):
    vocab = ["a", "Ã", "©", "None", "<s>"]  # é is the bytes C3 A9
    (tmp_path / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocab)}))
    (tmp_path / "merges.txt").write_text("")
    tokenizer = data.Tokenizer.load(tmp_path)
    assert tokenizer.special_ids == ()
    draft = _Draft(tokenizer, np.array([0]), cached.Prompts([], 4, ()))
    assert [draft.add(token) for token in (1, 2, 0, 1)] == ["", "é", "a", "\ufffd"]
