"""The temporal graph network: its memory, and that no score sees its own instant or a later one."""

import shutil

import jax
import numpy as np
import optax
import pytest

import ipujax
from ipujax.analysis.tuning import tune_config
from ipujax.train import RunConfig, estimate, predict, train, workload
from ipujax.train.loading import load
from ipujax.train.objective import Objective
from ipujax.train.tasks.graph import temporal

SMALL = dict(model="tgn", hidden=8, fanout=(3,), execution="fused")
NODES = 30


def random_events(count, seed=0):
    """Rows of a source, a target, a time and a feature. An instant has about four events."""
    rng = np.random.default_rng(seed)
    sources = rng.integers(NODES, size=count)
    targets = (sources + rng.integers(1, NODES, size=count)) % NODES
    return np.stack(
        [sources, targets, np.sort(rng.integers(count // 4, size=count)), rng.integers(2, size=count)], 1
    )


def write(path, rows, header="source,target,time,amount"):
    path.write_text(header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("temporal")
    keys = dict(holdout=0.4, batch_size=50, epochs=2, checkpoint_every=25)
    config = RunConfig(data=write(folder / "events.csv", random_events(4000)), **keys, **SMALL)
    return train(config, folder / "run", progress=False)


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    """Run one model with random weights over a stream, in plain JAX, for its scores and its memory."""
    path = tmp_path_factory.mktemp("replay") / "events.csv"

    def dataset_of(events):
        [dataset] = load(RunConfig(data=write(path, events), holdout=0.0, batch_size=3, **SMALL))
        return dataset

    objective = Objective(dataset_of(random_events(200)).config)
    params, infer = jax.jit(objective.init)(jax.random.key(0)), jax.jit(objective.infer_with_state)

    def scores(events):
        state, values = optax.tree.zeros_like(objective.state_shapes), []
        for batch in dataset_of(events).epoch(0):
            outputs, state = infer(params, state, batch)
            values += outputs["values"][:, 0].tolist()
        return np.array(values[: len(events)])

    return scores


def test_no_score_uses_its_own_instant_or_a_later_one(replay):
    events, others = random_events(200), random_events(200, seed=1)
    scores = replay(events)
    # The last event of an instant follows the others, often by a batch or two.
    for row in np.flatnonzero(np.diff(events[:, 2]))[20:32]:
        changed = events.copy()
        is_changed = (events[:, 2] >= events[row, 2]) & (np.arange(200) != row)
        changed[is_changed, :2] = others[is_changed, :2]
        changed[events[:, 2] >= events[row, 2], 3] ^= 1
        assert replay(changed)[row] == scores[row]


def test_the_memory_recalls_features_from_before_the_latest_neighbours(replay):
    def last_score(feature):
        """Nodes 0 and 1 meet at six times, of which the attention sees three, and then once more."""
        events = np.array([[node, node + 1, time, 0] for time in range(7) for node in range(0, NODES, 2)])
        events[0, 3] = feature
        return replay(events)[-NODES // 2]

    assert last_score(0) != last_score(1)


def test_random_events_cannot_be_predicted(run):
    assert abs(run.metrics["test_auc"] - 0.5) < 0.04 and abs(run.metrics["test_recency_auc"] - 0.5) < 0.04


def test_a_run_resumes_bit_for_bit_from_the_middle_of_an_epoch(run, tmp_path):
    last = str(run.metrics["steps"])
    shutil.copytree(
        run.directory, tmp_path / "run", ignore=shutil.ignore_patterns(last, "export", "result.json")
    )
    resumed = train(run.config, tmp_path / "run", resume=True, progress=False)
    assert (
        0 < resumed.metrics["measured_steps"] < 25
        and resumed.metrics["test_loss"] == run.metrics["test_loss"]
    )
    weights = [
        (folder / "export" / "model.safetensors").read_bytes() for folder in (run.directory, tmp_path / "run")
    ]
    assert weights[0] == weights[1]


def test_an_answer_depends_only_on_the_events_before_it(run, tmp_path, monkeypatch):
    """The nodes are not those of training, and the file is not in order of time."""
    events = random_events(300, seed=2) + np.array([100, 100, 0, 0])
    time = events[220, 2]
    asked = [[100 + node, 129 - node, time - node % 3 * 20] for node in range(15)] * 5
    whole = write(tmp_path / "whole.csv", events[np.argsort(-events[:, 2], kind="stable")])
    answers = predict(run.directory, whole, links=write(tmp_path / "asked.csv", asked, "source,target,time"))
    assert [(int(a["source"]), int(a["target"])) for a in answers] == [tuple(row[:2]) for row in asked]
    chances = [answer["probability"] for answer in answers]
    assert len(set(chances[:15])) == 15 and chances == pytest.approx(chances[:15] * 5, abs=1e-6)

    monkeypatch.setattr(temporal, "_LONG_STREAM", 0)  # nor on whether they are replayed in brief
    earlier = write(tmp_path / "earlier.csv", events[events[:, 2] < time])
    [alone] = predict(
        run.directory, earlier, links=write(tmp_path / "one.csv", asked[3:4], "source,target,time")
    )
    assert alone["probability"] == pytest.approx(chances[3], abs=1e-6)


def test_a_tables_own_split_is_used_if_it_follows_the_times(tmp_path):
    def splits(names):
        rows = [[0, 1 + row % 2, time, name] for row, (time, name) in enumerate(zip((3, 1, 1, 1, 2), names))]
        [dataset] = load(RunConfig(data=write(tmp_path / "a.csv", rows, "source,target,time,split"), **SMALL))
        return {name: items.tolist() for name, items in dataset.splits.items()}

    assert splits(["test", "train", "train", "train", ""]) == {"train": [1, 2, 3], "test": [0]}
    with pytest.raises(ValueError, match="test split starts at time 2, before the train split ends at 3"):
        splits(["train", "train", "train", "train", "test"])


def test_patience_takes_the_latest_training_events_for_val_and_loses_none(tmp_path):
    rows = [[0, 1 + time % 2, time, "train" if time < 100 else "test"] for time in range(120)]
    path = write(tmp_path / "a.csv", rows, "source,target,time,split")
    [dataset] = load(RunConfig(data=path, patience=2, **SMALL))
    sizes = {name: len(items) for name, items in dataset.splits.items()}
    assert sizes == {"train": 90, "val": 10, "test": 20}
    assert np.concatenate(list(dataset.splits.values())).tolist() == list(range(120))


def test_what_a_stream_cannot_do_is_refused(run, tmp_path):
    with pytest.raises(ValueError, match="needs the time of each edge"):
        load(RunConfig(model="tgn", data=write(tmp_path / "a.csv", [[0, 1], [1, 2]], "source,target")))
    with pytest.raises(ValueError, match="replicas must be 1"):
        workload(RunConfig(model="tgn", replicas=2))
    with pytest.raises(ValueError, match="fanout must be one number"):
        workload(RunConfig(model="tgn", fanout=(5, 5)))
    with pytest.raises(ValueError, match="float8 does not apply"):
        predict(run.directory, run.config.data, precision="float8")


@pytest.mark.slow
def test_it_learns_who_answers_whom_better_than_the_baseline(tmp_path):
    config = RunConfig(
        steps=60, learning_rate=0.03, micro_batches=2, precision="mixed", loss_scale="auto", **SMALL
    )
    metrics = train(config, tmp_path, progress=False).metrics
    assert metrics["test_auc"] > metrics["test_recency_auc"] > 0.75


@pytest.mark.slow
def test_strict_execution_gives_plain_jaxs_loss_and_memory(tmp_path):
    system = ipujax.system("bow", tiles=16)
    keys = SMALL | dict(execution="strict", system=system, batch_size=16, dropout=0.0)
    [dataset] = load(RunConfig(data=write(tmp_path / "a.csv", random_events(200)), **keys))
    work, key = workload(dataset.config), jax.random.key(0)
    params, step, batch = jax.jit(Objective(dataset.config).init)(key), work.step(), dataset.epoch(0).share(3)
    state = jax.tree.map(lambda x: jax.random.normal(key, x.shape), work.state)
    _, carried, loss = step(params, step.init(params)._replace(state=state), batch, key)
    expected = jax.jit(work.loss_fn)(params, state, batch, key)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), (loss, carried.state), expected)


@pytest.mark.slow
def test_the_memory_takes_room_and_no_copy_and_the_tuner_adds_no_replica():
    small, large = (estimate("tgn", table_nodes=nodes, inference=True) for nodes in (1000, 101_000))
    assert large.peak_bytes.sum() - small.peak_bytes.sum() > 100_000 * 64 * 4
    assert large.seconds["host"] == small.seconds["host"]
    fixed = dict(micro_batches=1, stages=[], shards=1, progress=False, keep=1)
    assert tune_config("tgn", system="bow-pod4", **fixed).best.options["replicas"] == 1
