"""Knowledge graphs: the models against their formulas, the ranks against NumPy, and whole runs."""

import jax
import numpy as np
import pytest
from train.samples import SMALL, assert_resumes_exactly, small_system

import ipujax
from ipujax import data, models
from ipujax.analysis.tuning import tune_config
from ipujax.models.graph import knowledge
from ipujax.train import RunConfig, estimate, predict, train
from ipujax.train.inference.forward import in_batches
from ipujax.train.loading import load
from ipujax.train.objective import Objective
from ipujax.train.tasks.graph import triples

MODELS = ("complex", "rotate", "transe")


def all_scores(model, params, heads, relations):
    """Score every entity as the tail of each query, in float64."""
    entities, learned = (np.float64(params[name]) for name in ("entities", "relations"))
    if model == "transe":
        return -abs((entities[heads] + learned[relations])[:, None] - entities).sum(-1)

    def as_complex(x):
        real, imaginary = np.split(x, 2, axis=1)
        return real + 1j * imaginary

    entities = as_complex(entities)
    if model == "complex":
        return ((entities[heads] * as_complex(learned)[relations]) @ entities.conj().T).real
    gaps = (entities[heads] * np.exp(1j * np.pi * learned[relations]))[:, None] - entities
    return -(abs(gaps.real) + abs(gaps.imag)).sum(-1)


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (knowledge, triples):
        monkeypatch.setattr(module, "BLOCK", 64)  # the 144 entities of the built-in graph overhang the third


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.usefixtures("small_blocks")
def test_filtered_ranks_agree_with_numpy_and_ties_count_half(model):
    rng = np.random.default_rng(0)
    [dataset] = load(RunConfig(model=model, table_width=6, batch_size=40, micro_batches=2))
    # Random relations, so that a query has several answers to filter.
    dataset.triples[:, 0] %= 20
    objective, items = Objective(dataset.config), dataset.splits["test"]
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), objective.param_shapes())
    params["entities"] = params["entities"][rng.integers(30, size=144)]  # each ties with some others

    rows = dataset.fixed_rows(items)
    infer = jax.jit(objective.infer)

    def by_micro_batch(params, batch):
        return in_batches(infer, 20)(params, batch)

    metrics = dataset.metrics(items, rows, in_batches(by_micro_batch, 40)(params, rows))

    def both_ways(rows):
        return [query for h, r, t in rows.tolist() for query in ((h, r, t), (t, r + 6, h))]

    ranks, losses, true = [], [], set(both_ways(dataset.triples))
    for head, relation, tail in both_ways(dataset.triples[items]):
        [scores] = all_scores(model, params, [head], [relation]).round(9)
        rivals = scores[[(head, relation, other) not in true for other in range(144)]]
        ranks.append(1 + (rivals > scores[tail]).sum() + (rivals == scores[tail]).sum() / 2)
        losses.append(np.logaddexp.reduce(scores) - scores[tail])
    ranks = np.array(ranks)
    wanted = {"loss": np.mean(losses), "mrr": (1 / ranks).mean(), "hits_at_10": (ranks <= 10).mean()}
    assert (ranks % 1).any() and metrics == pytest.approx(wanted, rel=1e-5)

    for value in (0, np.nan):  # a model that tells nothing apart, and one that has diverged
        params["entities"][:] = value
        with np.errstate(invalid="ignore"):
            metrics = dataset.metrics(items, rows, in_batches(by_micro_batch, 40)(params, rows))
        assert metrics["hits_at_10"] == 0 and metrics["mrr"] < 0.02


@pytest.mark.parametrize("model", MODELS)
def test_training_scores_a_row_against_negatives_that_all_rows_share(model):
    module = models.family_named(model).network(entities=9, relations=2, width=4, negatives=6)
    batch = {"heads": np.arange(9), "relations": np.arange(9) % 2, "tails": np.arange(9)[::-1]}
    keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    logits, variables = jax.jit(module.init_with_output, static_argnums=2)(keys, batch, True)
    scores = all_scores(model, variables["params"], batch["heads"], batch["relations"])
    drawn = batch["tails"][np.isinf(logits[:, 1:]).argmax(0)]  # each is masked in the row whose tail it is
    scores = np.c_[scores[np.arange(9), batch["tails"]], scores[:, drawn]]
    scores[:, 1:][drawn == batch["tails"][:, None]] = -np.inf
    np.testing.assert_allclose(logits, scores, atol=1e-5)


def test_the_l1_kernels_give_the_plain_gradient_tile_by_tile():
    rng = np.random.default_rng(0)
    queries, keys, weights = (np.float32(rng.normal(size=shape)) for shape in ((13, 6), (7, 6), (13, 7)))

    def through(distances):
        return jax.value_and_grad(lambda q, k: (distances(q, k) * weights).sum(), (0, 1))

    options = {"system": ipujax.system("bow", tiles=8), "execution": "strict"}
    own = ipujax.jit(through(knowledge.l1_distances), **options)
    plain = jax.jit(through(lambda q, k: abs(q[:, None] - k).sum(-1)))
    for got, wanted in zip(*(jax.tree.leaves(fn(queries, keys)) for fn in (own, plain))):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert "float32[13,7,6]" not in str(own.plan(queries, keys))


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_a_run_learns_the_board_resumes_exactly_and_completes_a_head_and_a_relation(tmp_path):
    sizes = dict(table_width=32, negatives=32, batch_size=64, steps=400, checkpoint_every=390)
    config = RunConfig(model="gnn", task="triples", **sizes, **SMALL)
    result = train(config, tmp_path / "run", progress=False)
    assert result.config.model == "complex" and result.metrics["test_mrr"] > 0.5
    assert_resumes_exactly(result)

    (tmp_path / "asked.txt").write_text("c3\tnorth\nk11\teast\n")
    answers = predict(result.directory, tmp_path / "asked.txt")
    assert [(x["head"], x["relation"], x["tail"]) for x in answers] == [
        ("c3", "north", "c4"),
        ("k11", "east", "l11"),
    ]
    assert answers[1:] == predict(result.directory, [("k11", "east")])
    others = list(answers[0]["others"].values())
    assert len(others) == 9 and others == sorted(others, reverse=True)
    assert others[0] < answers[0]["probability"] < 1 - sum(others)

    (tmp_path / "asked.txt").write_text("c3\tnorth\nc3\tnorht\n")
    with pytest.raises(data.DataError, match=r"line 2: 'norht' is none of the model's relations.*'north'"):
        predict(result.directory, tmp_path / "asked.txt")
    with pytest.raises(ValueError, match="takes pairs"):
        predict(result.directory, ["c3"])


@pytest.mark.slow
def test_shards_in_strict_execution_learn_what_one_ipu_does(tmp_path):
    sizes = dict(table_width=8, negatives=8, batch_size=16, steps=3, holdout=0.01, dropout=0, optimizer="sgd")
    config = RunConfig(model="rotate", system=small_system(2), **sizes)
    whole, cut = (
        train(config.replace(**changes), tmp_path / changes["execution"], progress=False).metrics
        for changes in ({"execution": "fused"}, {"execution": "strict", "shards": 2})
    )
    names = ("train_loss", "test_loss", "test_mrr")
    assert [cut[name] for name in names] == pytest.approx([whole[name] for name in names], rel=1e-4)


@pytest.mark.parametrize(
    "keys",
    [{"model": "complex", "table_width": 128}, {"model": "transe"}, {"model": "gcn", "task": "link"}],
    ids=lambda keys: keys["model"],
)
def test_a_step_takes_no_longer_with_five_million_rows_on_a_pod16(keys):
    config = RunConfig(system="bow-pod16", shards=16, device_iterations=1000, **keys)
    small, large = (estimate(config, table_nodes=rows) for rows in (200_000, 5_000_000))
    assert large.verdict == "fits"
    assert large.step_seconds < 1.02 * small.step_seconds


@pytest.mark.slow
def test_the_tuner_finds_the_shards_that_a_table_needs():
    tuning = tune_config("complex", table_nodes=1_500_000, system="bow-pod4", keep=1, progress=False)
    assert tuning.best.options["shards"] == 4 and tuning.best.report.fits


def test_a_resume_knows_the_val_triples_whatever_the_micro_batch_is():
    config = RunConfig(model="complex", batch_size=64, patience=2)
    [whole], [cut] = load(config), load(config.replace(micro_batches=4))
    val = whole.splits["val"]
    assert whole.scored_digest(val) == cut.scored_digest(val)
    cut.triples[val[0], 2] += 1
    assert whole.scored_digest(val) != cut.scored_digest(val)
