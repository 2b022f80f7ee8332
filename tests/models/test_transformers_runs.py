"""The exports of runs, as `transformers` uses them. `pytest -m transformers` runs these."""

import importlib

import numpy as np
import pytest

from ipujax import data
from ipujax.train import RunConfig, generate, predict, train

pytestmark = pytest.mark.transformers

TEXTS = ["a red fox", "a blue dog and a cat", "red", "the blue, blue sea §"]
QUICK = dict(holdout=0, execution="fused", batch_size=2, learning_rate=0.01)


@pytest.fixture(scope="module")
def transformers():
    return importlib.import_module("transformers")


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("model_type", ["mpnet", "modernbert"])
def test_a_trained_classifier_answers_as_in_transformers(model_type, is_new, transformers, tmp_path):
    file = tmp_path / "colours.tsv"
    file.write_text("text\tlabel\n" + "".join(f"{text[:12]}\t{'red' in text}\n" for text in TEXTS))
    if is_new:
        start = dict(model=f"{model_type}-base", layers=2, hidden=16, heads=2, vocab_size=64)
    else:
        tokenizer = data.WordPiece.build(TEXTS, 64)
        sizes = dict(
            vocab_size=64, num_hidden_layers=2, hidden_size=16, num_attention_heads=2, intermediate_size=16
        )
        config = transformers.AutoConfig.for_model(model_type, pad_token_id=tokenizer.pad_id, **sizes)
        transformers.set_seed(0)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "start")
        tokenizer.save(tmp_path / "start")
        start = dict(pretrained=tmp_path / "start")
    train(RunConfig(data=file, steps=30, **start, **QUICK), tmp_path / "run", progress=False)
    texts = [*(text[:12] for text in TEXTS), *TEXTS]  # those of training, and longer ones
    ours = predict(tmp_path / "run", texts)
    theirs = transformers.pipeline("text-classification", str(tmp_path / "run/export"))(texts, batch_size=4)
    assert [a["label"] for a in ours] == [a["label"] for a in theirs]
    assert [a["label"] for a in ours[:4]] == ["True", "False"] * 2
    np.testing.assert_allclose([a["probability"] for a in ours], [a["score"] for a in theirs], atol=1e-4)


def test_embeddings_are_those_of_sentence_transformers_before_and_after_training(transformers, tmp_path):
    library = importlib.import_module("sentence_transformers")
    parts = importlib.import_module("sentence_transformers.sentence_transformer.modules")
    tokenizer = data.WordPiece.build(TEXTS, 64)
    sizes = dict(
        vocab_size=64, num_hidden_layers=1, hidden_size=16, num_attention_heads=2, intermediate_size=16
    )
    transformers.set_seed(0)
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "encoder")
    tokenizer.save(tmp_path / "encoder", max_length=8)
    pooling = parts.Pooling(16, ["weightedmean", "max", "lasttoken", "mean_sqrt_len_tokens"])
    modules = [parts.Transformer(str(tmp_path / "encoder")), pooling, parts.Dense(64, 6), parts.Normalize()]
    settings = dict(prompts={"own": "a "}, default_prompt_name="own", truncate_dim=5)
    library.SentenceTransformer(modules=modules, **settings).save(
        str(tmp_path / "start"), create_model_card=False
    )

    file = tmp_path / "pairs.tsv"
    file.write_text("anchor\tpositive\nred\ta fox\nblue\tthe sea\n")
    keys = dict(pretrained=tmp_path / "start", data=file, steps=3, lora_rank=2)
    train(RunConfig(**keys, **QUICK), tmp_path / "run", progress=False)
    vectors = []
    for folder in (tmp_path / "start", tmp_path / "run/export"):
        with pytest.warns(UserWarning, match="lose their end to sequence_length 8"):
            vectors.append([answer["embedding"] for answer in predict(folder, TEXTS, execution="fused")])
        np.testing.assert_allclose(
            vectors[-1], library.SentenceTransformer(str(folder)).encode(TEXTS), atol=1e-5
        )
    assert abs(np.subtract(*vectors)).max() > 0.01


def test_a_new_decoder_generates_the_same_in_transformers(transformers, tmp_path):
    (tmp_path / "prose.txt").write_text("The kettle is hot.\n\n" * 8)
    sizes = dict(model="decoder", layers=1, hidden=32, vocab_size=300, sequence_length=16)
    train(
        RunConfig(data=tmp_path / "prose.txt", steps=80, **sizes, **QUICK), tmp_path / "run", progress=False
    )
    (ours,) = generate(tmp_path / "run", "The kettle", new_tokens=12).generations
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "run/export"))
    (theirs,) = pipeline("The kettle", do_sample=False, max_new_tokens=12)
    assert ours.ended and ours.prompt + ours.text == theirs["generated_text"] == "The kettle is hot."
