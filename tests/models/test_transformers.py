"""Token ids, offsets and logits against Hugging Face's `transformers`, both ways, for each family.

`pytest -m transformers` runs these, where `transformers` and PyTorch are installed.
"""

import importlib
import json
import random

import jax
import numpy as np
import pytest
from train.samples import TINY_BERT

from ipujax import data, models
from ipujax.data.tokenizers import offsets
from ipujax.train import RunConfig, predict, train

pytestmark = pytest.mark.transformers

NAMES = {
    "bert": "dslim/bert-base-NER",  # cased, and only a vocab.txt
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
TEXTS = [
    "The kettle's  hot, isn't it?",
    " Schön: cafe\u0301 İstanbul ﬁne ＡＢＣ ½ ΟΔΟΣ Straße",
    "中文和日本語のテキスト 한국어 हिन्दी ภาษาไทย مرحبا",
    "Emoji 🙂👍🏽 and\tcontrols\u200b\x07 in\nlines " + "x" * 120,
    "A [SEP] b[MASK] c </s>d <mask> <unk> [UNK].",
]
HEADS = {
    "AutoModel": models.Bert,
    "AutoModelForMaskedLM": models.BertMaskedLM,
    "AutoModelForSequenceClassification": lambda config: models.BertClassifier(config, 3),
    "AutoModelForTokenClassification": lambda config: models.BertTagger(config, 3),
    "AutoModelForQuestionAnswering": models.BertSpanPredictor,
}


@pytest.fixture(scope="module")
def transformers():
    return importlib.import_module("transformers")


@pytest.fixture(scope="module")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="module", params=NAMES.values())
def both(request, transformers):
    return data.Tokenizer.load(request.param), transformers.AutoTokenizer.from_pretrained(request.param)


def assert_same_rows(ours, theirs):
    for texts in (TEXTS, list(zip(TEXTS, TEXTS[1:] + TEXTS[:1]))):
        for length in (17, 18, 160):
            batch, _ = data.encode_texts(ours, texts, length)
            cut = dict(max_length=length, truncation=True, padding="max_length", return_token_type_ids=True)
            expected = theirs(texts, **cut)
            assert batch["tokens"].tolist() == expected["input_ids"]
            assert batch["segments"].tolist() == expected["attention_mask"]
            assert batch.get("types", 0 * batch["tokens"]).tolist() == expected["token_type_ids"]


def test_token_ids_agree_from_the_hub_and_from_either_sides_files(both, transformers, tmp_path):
    ours, theirs = both
    assert_same_rows(ours, theirs)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_rows(data.Tokenizer.load(tmp_path / "theirs"), theirs)

    ours.save(tmp_path / "ours", 160)
    family = next(family for family, name in NAMES.items() if name == theirs.name_or_path)
    (tmp_path / "ours/config.json").write_text(json.dumps({"model_type": family}))
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert reloaded.model_max_length == 160
    assert_same_rows(ours, reloaded)

    words = TEXTS[1].split()
    ours.save(tmp_path / "ours", for_words=True)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")(words, is_split_into_words=True)
    assert np.concatenate(ours.encode_words(words)).tolist() == expected["input_ids"][1:-1]


def test_offsets_agree_also_where_the_library_gives_none(both):
    ours, theirs = both
    rng, words = random.Random(0), " ".join(TEXTS).split(" ")
    mixed = [
        "".join(w + rng.choice([" ", " ", ", ", "", "\n"]) for w in rng.sample(words, 6)) for _ in range(200)
    ]
    for text in TEXTS + mixed:
        expected = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        spans = offsets.tidied(text, expected["offset_mapping"])
        ids, given = ours.encode_with_offsets(text)
        assert ids.tolist() == expected["input_ids"]
        found_again = offsets.tidied(text, ours._spans(text, ids))
        for index, (start, stop) in enumerate(spans):
            if ours.decode(ids[index : index + 1]).strip():  # a lone space has no place of its own
                assert tuple(given[index]) == found_again[index] == (start, stop), (text, index)


def test_a_built_vocabulary_loads(transformers, tmp_path):
    ours = data.WordPiece.build(TEXTS, 200)
    ours.save(tmp_path)
    assert_same_rows(ours, transformers.AutoTokenizer.from_pretrained(tmp_path))


def small_config(transformers, family, activation, outputs):
    sizes = dict(vocab_size=30, max_position_embeddings=14, num_labels=outputs)
    if family == "distilbert":
        sizes |= dict(dim=8, n_layers=2, n_heads=2, hidden_dim=12, activation=activation)
    elif family == "modernbert":
        sizes |= dict(hidden_size=8, num_hidden_layers=3, num_attention_heads=2, intermediate_size=12)
        sizes |= dict(
            hidden_activation=activation, local_attention=4, classifier_pooling="mean", pad_token_id=0
        )
        sizes |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    else:
        sizes |= dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=12)
        sizes |= dict(
            hidden_act=activation, layer_norm_eps=1e-2, type_vocab_size=2 if family == "bert" else 1
        )
    return transformers.AutoConfig.for_model(family, **sizes)


def their_outputs(torch, model, batch):
    inputs = {"input_ids": batch["tokens"], "attention_mask": batch["segments"]}
    if model.config.model_type == "bert":
        inputs["token_type_ids"] = batch["types"]
    with torch.no_grad():
        outputs = model.eval()(**{name: torch.tensor(value).long() for name, value in inputs.items()})
    return np.stack(outputs[:2], -1) if "start_logits" in outputs else outputs[0].numpy()


@pytest.mark.parametrize("family", [*NAMES, "modernbert"])
@pytest.mark.parametrize(
    ("head", "activation"), list(zip(HEADS, ["gelu", "relu", "gelu_new", "silu", "gelu"]))
)
def test_logits_agree_both_ways(family, head, activation, transformers, torch, tmp_path):
    torch.manual_seed(0)
    config = small_config(transformers, family, activation, 2 if "Question" in head else 3)
    theirs = getattr(transformers, head).from_config(config)
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.5)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=2000)
    assert (tmp_path / "theirs/model.safetensors.index.json").exists()

    real = np.arange(12) < np.array([[12], [7]])
    tokens = np.where(real, np.random.default_rng(0).integers(5, 30, real.shape), theirs.config.pad_token_id)
    batch = {"tokens": tokens, "segments": np.int32(real), "types": np.int32(real & (np.arange(12) > 3))}
    model = HEADS[head](models.load_bert_config(tmp_path / "theirs", fused_qkv=activation == "silu"))
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)["params"]
    params = models.load_bert_params(tmp_path / "theirs", shapes)
    ours = jax.jit(model.apply)({"params": params}, batch)
    ours = np.stack(ours, -1) if isinstance(ours, tuple) else np.asarray(ours)
    scored = real if ours.ndim == 3 else ...
    np.testing.assert_allclose(ours[scored], their_outputs(torch, theirs, batch)[scored], atol=1e-4)

    packed = data.pack_sequences([tokens[1, :7], tokens[0, :5]], 12, None) | {"starts": np.int32([[0, 7]])}
    alone = {"tokens": tokens[:1, :5], "segments": np.ones((1, 5)), "types": np.zeros((1, 5))}
    second = np.asarray(jax.jit(model.apply)({"params": params}, packed))
    second = np.moveaxis(second, 0, -1) if "Question" in head else second
    second = second[:, 1] if "Sequence" in head else second[:, 7:]
    np.testing.assert_allclose(second, their_outputs(torch, theirs, alone), atol=1e-4)

    models.export_bert(tmp_path / "ours", model.config, params)
    reloaded, found = getattr(transformers, head).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not found["unexpected_keys"] and all("pooler" in key for key in found["missing_keys"])
    assert type(reloaded).__name__ == reloaded.config.architectures[0]
    np.testing.assert_allclose(ours[scored], their_outputs(torch, reloaded, batch)[scored], atol=1e-4)


def test_a_runs_export_gives_the_runs_scores(transformers, tmp_path):
    pairs = [("Red fox", "a dog"), ("Blue", "a cat, a fox")]
    (tmp_path / "a.tsv").write_text(
        "sentence1\tsentence2\tscore\nRed fox\ta dog\t10.5\nBlue\ta cat, a fox\t70\n"
    )
    config = RunConfig(data=tmp_path / "a.tsv", steps=20, batch_size=2, fused_qkv=True, **TINY_BERT)
    train(config, tmp_path / "run", progress=False)
    folder = tmp_path / "run/export"
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(pairs, padding=True, return_tensors="pt")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    np.testing.assert_allclose([a["score"] for a in predict(folder, pairs)], theirs.detach()[:, 0], rtol=1e-5)
