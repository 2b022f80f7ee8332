"""One configuration from YAML, flags and Python, and what it turns into from shapes alone."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
from train.samples import SMALL, small_system

import ipujax
from ipujax.train import RunConfig, estimate, workload
from ipujax.train.loading import load
from ipujax.train.tasks.registry import resolve
from ipujax.train.workloads import step_options

CONFIGS = Path(__file__).parents[2] / "configs"


def test_a_configuration_survives_yaml(tmp_path):
    config = RunConfig(
        model="bert-large", stages=["layer_3", "layer_10"], memory_proportion=[0.15, 0.25], loss_scale="auto",
        system={"base": "bow", "ipus": 2}, learning_rate=1e-5, data=Path("année.csv"), packing=False,
    )  # fmt: skip
    config.save(tmp_path / "run.yaml")
    assert RunConfig.load(tmp_path / "run.yaml") == config
    assert (tmp_path / "run.yaml").read_text("utf-8").startswith("version: 1\n")


def test_text_is_parsed_as_flags_need():
    parsed = RunConfig(
        steps="10", learning_rate="1e-3", stages="a, b", memory_proportion="0.1,0.2", loss_scale="8"
    )
    assert parsed == RunConfig(
        steps=10, learning_rate=0.001, stages=("a", "b"), memory_proportion=(0.1, 0.2), loss_scale=8.0
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes("# café\r\nmodel: gat\r\nlearning_rate: 1e-3\r\n".encode(encoding))
    assert RunConfig.load(tmp_path / "run.yaml") == RunConfig(model="gat", learning_rate=0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model: gcn\nlearning_rte: 1",
            r"run.yaml, line 2: unknown key 'learning_rte'. Did you mean 'learning_rate'",
        ),
        ("micro-batches: 2", "Did you mean 'micro_batches'"),
        ("seed: 1\nseed: 2", 'run.yaml, line 2: .*duplicate key "seed"'),
        ("system:\n  ipus: 2\n  ipus: 4", 'run.yaml, line 3: .*duplicate key "ipus"'),
        ("steps: 1:30", "steps must be a whole number"),
        ("schedule: groupd", "schedule must be grouped, interleaved, sequential.*Did you mean 'grouped'"),
        ("epochs: 1.5", "epochs must be a whole number"),
        ("epochs: true", "epochs must be a whole number"),
        ("learning_rate: .nan", "learning_rate must be a number"),
        ("dropout: 1", "dropout must be at least 0 and below 1"),
        ("memory_proportion: [0.2, 2]", "memory_proportion must be above 0 and at most 1, not 2"),
        ("epochs: 1\nsteps: 1", "not both"),
        ("train_step: {replicas: 2}", "MODULE:FUNCTION --options"),
        ("version: 2", "version is 2"),
        ("model: [gcn", "run.yaml, line 1: not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "expected lines of `key: value`"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        RunConfig.load(tmp_path / "run.yaml")


def test_values_mean_what_they_look_like(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "version: '1'\nsteps: 0100\ndata: 2024-01-02\nlabel_column: 2024\nsystem: {clock_hz: 2e9, tiles: 064}"
    )
    config = RunConfig.load(tmp_path / "run.yaml")
    assert (config.steps, config.data, config.label_column) == (100, "2024-01-02", "2024")
    system = step_options(config)["system"]
    assert (system.clock_hz, system.tiles) == (2e9, 64)


def test_values_as_people_and_programs_give_them(tmp_path):
    (tmp_path / "run.yaml").write_text("packing: no\nrecompute: On\nlabel_column: no\nsteps: 1e3\nwarmup: .1")
    expected = RunConfig(packing=False, recompute=True, label_column="no", steps=1000, warmup=0.1)
    assert RunConfig.load(tmp_path / "run.yaml") == expected
    assert expected.replace(steps=np.int64(1000), warmup=np.float64(0.1)) == expected
    assert expected.replace(steps="1_000", warmup=".1") == expected
    assert RunConfig(system="{base: bow, ipus: 2}").system == {"base": "bow", "ipus": 2}
    for bad in ({"steps": "yes"}, {"learning_rate": "inf"}, {"steps": "null"}, {"data": 1.5}):
        with pytest.raises(ValueError, match="must be"):
            RunConfig(**bad)


def test_a_misspelt_key_from_python_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'replicas'"):
        RunConfig().replace(replica=2)


def test_a_change_displaces_what_it_makes_redundant():
    assert RunConfig(steps=5).replace(epochs=2) == RunConfig(epochs=2)
    config = RunConfig(batch_size=64, micro_batch_size=8, micro_batches=8)
    assert resolve(config.replace(micro_batches=2)).batch_size == 64
    assert resolve(config.replace(micro_batch_size=4)).micro_batches == 16
    assert resolve(config.replace(replicas=2)).batch_size == 64


@pytest.mark.parametrize("changes", [{}, {"micro_batches": 8}, {"replicas": 2, "micro_batch_size": 4}])
def test_the_batch_of_an_update_does_not_depend_on_its_cut(changes):
    config = resolve(RunConfig(**changes))
    assert config.batch_size == 32
    assert resolve(config) == config


def test_batch_arithmetic_is_refused_with_values_that_work():
    with pytest.raises(ValueError, match=r"batch_size 8 .* micro_batches 3 .* Use 6 or 9"):
        workload(RunConfig(batch_size=8, micro_batches=3))
    with pytest.raises(ValueError, match=r"batch_size is 8, .* is 12"):
        workload(RunConfig(batch_size=8, micro_batches=3, micro_batch_size=4))


def test_a_workload_is_shapes_and_reads_no_data():
    work = workload(RunConfig(model="bert-base", task="span", data="absent.json", precision="float16"))
    leaves = jax.tree.leaves(work.params)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) and leaf.dtype == "float16" for leaf in leaves)
    assert sum(leaf.size for leaf in leaves) == 108_893_186  # as Hugging Face's BertForQuestionAnswering
    assert work.batch(5)["tokens"].shape == (5, 128)


def test_a_graph_model_names_the_size_that_it_lacks():
    with pytest.raises(ValueError, match="pack_nodes is not set"):
        workload(RunConfig(model="gcn", outputs=2))


def test_a_pipeline_too_short_for_real_ipus_gets_a_note():
    sizes = {"task": "span", "layers": 8, "hidden": 8, "vocab_size": 16, "sequence_length": 8}
    config = RunConfig(**sizes, **SMALL, stages=[f"layer_{i}" for i in range(1, 8)], micro_batches=1)
    report = estimate(config, system=small_system(8))
    assert len(report.stage_ipus) == 8
    assert any("15" in note and "micro" in note for note in report.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ipus"), [(f"bert-{s}-pod{n}", n) for s in ("base", "large") for n in (16, 64)]
)
def test_the_vendors_layouts_fit(name, ipus):
    report = estimate(str(CONFIGS / f"{name}.yaml"))
    assert report.fits and tuple(report.stage_ipus) == (0, 1, 2, 3, 0)
    assert (report.peak_bytes.max(1) > 0).sum() == ipus
    assert report.samples_per_second * report.step_seconds == pytest.approx(65536)


@pytest.mark.shared
def test_the_flax_bert_costs_what_the_calibrated_transformer_does(monkeypatch):
    monkeypatch.syspath_prepend(CONFIGS.parents[1] / "shared" / "acceptance")
    accuracy = importlib.import_module("accuracy")
    [row] = (row for row in accuracy.read("transformers") if row["id"] == "e0037")
    calibrated, _ = accuracy.transformers(row)
    report = estimate(str(CONFIGS / "bert-base-pod16.yaml"))
    assert report.step_seconds == pytest.approx(calibrated.step_seconds, rel=0.04)


@pytest.mark.parametrize("name", ["bow", "gc200", "c600", "bow-pod64"])
def test_a_system_is_taken_as_it_is_and_survives_yaml(tmp_path, name):
    system = ipujax.system(name, tiles=16, clock_hz=1.25e9)
    RunConfig(system=system).save(tmp_path / "run.yaml")
    assert workload(RunConfig.load(tmp_path / "run.yaml").replace(layers=1)).options["system"] == system


def test_only_one_whole_graph_stays_on_the_chip(tmp_path):
    sizes = RunConfig(model="gcn", outputs=2, node_features=4, pack_nodes=8, pack_edges=8, pack_graphs=1)
    assert workload(sizes).options["batch_on_chip"] and load(RunConfig(model="gcn"))[0].config.batch_on_chip
    assert not workload(resolve(sizes).replace(fanout=(2, 2))).options["batch_on_chip"]
    edges = dict(senders=[0, 2], receivers=[1, 3], node_graph=[0, 0, 1, 1])
    np.savez(tmp_path / "two.npz", features=np.eye(4), labels=[0, 1, 0, 1], **edges)
    assert not load(RunConfig(model="gcn", data=tmp_path / "two.npz", pack_graphs=1))[0].config.batch_on_chip
