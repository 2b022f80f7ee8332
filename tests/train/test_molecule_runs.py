"""Runs on molecules, and what reaches a network of the features and the weights of edges."""

import jax
import numpy as np
import pytest
from train.samples import SMALL

from ipujax.train import RunConfig, estimate, predict, train
from ipujax.train.loading import load
from ipujax.train.objective import Objective
from ipujax.train.tasks.registry import task_of


def write(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def test_no_spelling_of_a_held_out_molecule_is_trained_on(tmp_path):
    spellings = ("{}c1ccccc1", "C1=CC=CC=C1{}", "[H]c1ccc({})cc1")
    rows = [(form.format("C" * size), size + 0.5) for size in range(1, 11) for form in spellings]
    [dataset] = load(RunConfig(model="gnn", data=write(tmp_path / "m.csv", "smiles,y", rows), holdout=0.3))
    train_sizes, test_sizes = ({*dataset.graphs.node_counts[items]} for items in dataset.splits.values())
    assert (len(train_sizes), len(test_sizes), train_sizes & test_sizes) == (7, 3, set())
    assert (dataset.config.model, dataset.config.edge_features) == ("gin", 8)


def test_a_column_that_is_asked_for_is_standardised_by_the_training_molecules(tmp_path):
    rows = [("C", 280, 1.5, "train"), ("N", 320, 2.5, "train"), ("O", 400, 0.5, "test")]
    path = write(tmp_path / "m.csv", "smiles,kelvin,y,split", rows)
    [dataset] = load(RunConfig(model="gin", data=path, feature_columns=("kelvin",)))
    assert dataset.graphs.nodes[:, -1].tolist() == [-1, 1, 5]
    path = write(tmp_path / "new.csv", "Kelvin,smiles", [(340, "N")])
    assert task_of(dataset.config).read_new(dataset.config, dataset.names, path).graphs.nodes[0, -1] == 2


@pytest.mark.slow
def test_a_strict_run_resumes_exactly_and_predicts_for_new_smiles(tmp_path):
    rows = [("C" * size + end, size + len(end) / 4) for size in range(1, 5) for end in ("O", "=O", "#N")]
    sizes = dict(layers=1, hidden=4, pack_graphs=2, batch_size=2, steps=4, decay="constant", warmup=0.0)
    path = write(tmp_path / "m.csv", "drawn,y", rows)
    config = RunConfig(model="gin", data=path, smiles_column="drawn", holdout=0, **sizes, **SMALL)
    config = config.replace(execution="strict")
    train(config, tmp_path / "whole", progress=False)
    train(config.replace(steps=2), tmp_path / "halves", progress=False)
    train(config, tmp_path / "halves", resume=True, progress=False)
    whole, halves = (tmp_path / name / "export" / "model.safetensors" for name in ("whole", "halves"))
    assert whole.read_bytes() == halves.read_bytes()

    new = ["OCC(C)=O", "CC(=O)CO", "C"]
    answers = predict(tmp_path / "whole", new, execution="fused")
    first, same, other = (answer["values"]["y"] for answer in answers)
    assert first == pytest.approx(same) and first != pytest.approx(other)
    (tmp_path / "new.txt").write_text("\n".join(new))
    assert predict(tmp_path / "whole", tmp_path / "new.txt", execution="fused") == answers
    with pytest.raises(ValueError, match=r"line 2: 'C\(' is not a molecule"):
        predict(tmp_path / "whole", ["C", "C("])
    with pytest.raises(ValueError, match="element=Si"):
        predict(tmp_path / "whole", ["C[SiH3]"])


def ring(folder, weights):
    write(folder / "nodes.csv", "id,size,label", [(i, i / 10, i % 2) for i in range(12)])
    rows = [(i, (i + 1) % 12, weight, 2000 + i) for i, weight in enumerate(weights)]
    return write(folder / "edges.csv", "source,target,weight,built", rows).parent


@pytest.mark.filterwarnings("ignore:.*not read")
@pytest.mark.parametrize("keys", [{}, {"fanout": (2,)}, {"fanout": (2,), "task": "link"}], ids=str)
def test_edges_reach_the_batches_in_any_unit(tmp_path, keys):
    config = RunConfig(model="gcn", data=ring(tmp_path, [100, 300] * 6), holdout=0, **keys)
    [dataset] = load(config)
    batch = next(iter(dataset.epoch(0)))
    shapes = task_of(dataset.config).batch_shapes(dataset.config, dataset.config.batch_size)
    assert jax.tree.map(np.shape, batch) == jax.tree.map(lambda x: x.shape, shapes)
    assert set(np.ravel(batch.weights)) - {0} == {0.5, 1.5}
    assert np.max(batch.edges) == pytest.approx(5.5 / np.std(range(12)), rel=1e-4)
    assert "edge_kernel" in Objective(dataset.config).param_shapes()["layer_0"]

    [plain] = load(config.replace(edge_features=0, edge_weights=False))
    batch = next(iter(plain.epoch(0)))
    assert not jax.tree.leaves((batch.edges, batch.weights))
    assert "This gcn model does not use the data's edge features." in plain.notes


def test_a_table_of_edges_alone_gives_its_weights_and_no_other_column(tmp_path):
    rows = [(i, i + 1, 1 + 2 * (i % 2), i) for i in range(4)]
    path = write(tmp_path / "calls.csv", "source,target,weight,minutes", rows)
    with pytest.warns(UserWarning, match="not read: 'minutes'$"):
        [dataset] = load(RunConfig(model="gcn", task="link", data=path, holdout=0))
    assert dataset.links.weights.tolist() == [0.5, 1.5] * 2 and dataset.config.edge_features == 0


def test_signed_weights_are_a_feature_and_new_files_need_the_weights_of_training(tmp_path):
    [signed] = load(RunConfig(model="gcn", data=ring(tmp_path, [-1, 1] * 6)))
    assert (signed.config.edge_weights, signed.graphs.edge_features) == (False, ("built", "weight"))
    [dataset] = load(RunConfig(model="gcn", data=ring(tmp_path, [1, 2] * 6)))
    write(tmp_path / "edges.csv", "source,target,built", [(0, 1, 2000)])
    with pytest.raises(ValueError, match="trained with edge weights"):
        task_of(dataset.config).read_new(dataset.config, dataset.names, tmp_path)


def test_graphs_that_differ_only_in_their_weights_are_not_duplicates(tmp_path):
    first = 2 * np.arange(10)
    arrays = dict(senders=first, receivers=first + 1, batch=np.arange(20) // 2, y=np.arange(10) % 2)
    np.savez(tmp_path / "g.npz", edge_weight=1 + np.arange(10), **arrays)
    [dataset] = load(RunConfig(model="gin", data=tmp_path / "g.npz"))
    assert len(dataset.splits["test"]) == 1
    np.testing.assert_allclose(dataset.graphs.weights[:10], dataset.graphs.weights[10:])


@pytest.mark.slow
def test_an_estimate_from_sizes_counts_the_edges():
    sizes = dict(pack_graphs=8, pack_nodes=160, pack_edges=340, node_features=35, outputs=1, layers=1)
    config = RunConfig(model="gin", task="regression", system={"base": "bow", "tiles": 8}, **sizes)
    assert estimate(config, edge_features=8, edge_weights=True).step_seconds > estimate(config).step_seconds
