from pathlib import Path

import numpy as np
import pytest

import ipujax
from ipujax.analysis.validation import a100
from ipujax.analysis.validation.calibration import calibrate
from ipujax.analysis.validation.constants import CONSTANTS
from ipujax.analysis.validation.measurements import read_cases
from ipujax.analysis.validation.runs import RebuiltRun
from ipujax.analysis.validation.spreads import MARGIN, fit_spreads
from ipujax.hardware import FITTED
from ipujax.hardware.devices import A100
from ipujax.report.trust import SPREADS, WAITS

ROOT = Path(__file__).parents[3]
HEADER = "op,num_inputs,num_features,num_outputs,value\n"


def test_it_recovers_the_constants_of_a_known_machine(tmp_path):
    rows = [f"scatter_add,{inputs},64,{outputs}," for inputs in (16, 64) for outputs in (32, 4096, 32768)]
    (table := tmp_path / "gather_scatter.csv").write_text(HEADER + "".join(f"{row}1\n" for row in rows))
    truth = {name: constant.start for name, constant in CONSTANTS.items()} | {"scatter_word_cycles": 12}
    cycles = [case.run.plan(**truth).step_seconds() * 1.85e9 for case in read_cases([tmp_path])]
    table.write_text(HEADER + "".join(f"{row}{count}\n" for row, count in zip(rows, cycles)))

    found = calibrate(tmp_path)
    assert found.constants["scatter_word_cycles"] == pytest.approx(12, rel=0.05)
    assert found.constants["product_cycles"] == truth["product_cycles"]  # no row bears on it
    assert found.errors["gather_scatter"].cross_validated < 0.03
    (tmp_path / "mine.yaml").write_text(found.to_yaml())
    assert ipujax.system(tmp_path / "mine.yaml") == ipujax.system("bow", name="mine", **found.constants)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gather,16,64,32,0", "not a positive number"),
        ("take,16,64,32,9", "not one of"),
        ("gather,1.5,64,32,9", "whole"),
        ("gather,2.000,64,32,9", "whole"),
        ('gather,16,64,32,"1,388"', "decimals or thousands"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    (tmp_path / "gather_scatter.csv").write_text(f"{HEADER}gather,16,64,32,9\n{row}\n")
    with pytest.raises(ValueError, match=f"gather_scatter.csv.*3.*{message}"):
        read_cases([tmp_path])


SPARSE = "dtype,block,density,m,k,n,value,unit\n"


@pytest.mark.slow
def test_sparse_rows_move_the_sparse_constants_and_no_others(tmp_path):
    rows = [f"fp16,{side},0.25,2048,2048,16," for side in (1, 4)]
    (table := tmp_path / "sparse_matmul.csv").write_text(
        SPARSE + "".join(f"{row}1,speed-up\n" for row in rows)
    )
    starts = {name: constant.start for name, constant in CONSTANTS.items()}
    truth = starts | {"sparse_block_cycles": 150, "sparse_slot_cycles": 4}
    elements, blocks = read_cases([tmp_path])
    speedup = elements.seconds / elements.run.plan(**truth).step_seconds()
    tflops = blocks.run.plan().flops / blocks.run.plan(**truth).step_seconds() / 1e12
    table.write_text(f"{SPARSE}{rows[0]}{speedup},speed-up\n{rows[1]}{tflops},TFLOP/s\n")
    found = calibrate(tmp_path).constants
    assert found == pytest.approx(truth, rel=0.05)
    assert {name for name in found if found[name] != starts[name]} == {
        "sparse_block_cycles",
        "sparse_slot_cycles",
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("fp16,3,0.25,64,64,4,1,speed-up", "divisor"),
        ("fp16,4,25,64,64,4,1,speed-up", "a share like"),
        ("fp16,4,1e-9,64,64,4,1,TFLOP/s", "at least one block"),
        ("fp16,1,0.25,1000000,1000000,4,1,speed-up", "at most"),
        ("fp16,4,0.25,64,64,4,1,ms", "not one of"),
    ],
)
def test_a_bad_sparse_row_is_named(tmp_path, row, message):
    (tmp_path / "sparse_matmul.csv").write_text(SPARSE + row)
    with pytest.raises(ValueError, match=f"line 2.*{message}"):
        read_cases([tmp_path])


def test_a_table_as_a_german_spreadsheet_saves_it(tmp_path):
    (tmp_path / "MatMul.CSV").write_text("dtype;m;k;n;value\nfp16;1000;1000;1000;2,5\n")
    assert [case.seconds for case in read_cases([tmp_path])] == [pytest.approx(2e9 / 2.5e12)]


def test_a_misspelt_place_of_the_optimizer_is_not_taken_for_the_chip(tmp_path):
    (tmp_path / "transformers.csv").write_text(
        "model,system,layers_per_ipu,hidden,heads,vocab,seq_len,head,predictions,micro_batch,micro_batches,"
        "replicas,optimizer,optimizer_state,memory_proportion,value\n"
        "Small,bow-pod4,1 1,64,2,100,16,span,0,2,4,1,adam,streamed,0.25,1000\n"
    )
    with pytest.raises(ValueError, match=r"line 2.*not one of streaming, onchip"):
        read_cases([tmp_path])


INFERENCE = "model,system,dtype,batch,layers,hidden,heads,ffn,vocab,seq_len,settings,value\n"


def test_a_family_is_predicted_by_a_fit_that_saw_none_of_its_rows(tmp_path):
    """Two families do the same work, and one is measured to be slower. Neither can predict the other."""
    rows = [f"{model},bow,fp16,1,1,32,2,64,50,16,," for model in ("Ant-Small", "ANT Large", "Bee")]
    (table := tmp_path / "inference.csv").write_text(INFERENCE + "".join(f"{row}1\n" for row in rows))
    rate = 1 / read_cases([tmp_path])[0].run.plan().step_seconds()
    table.write_text(INFERENCE + "".join(f"{row}{rate / x}\n" for row, x in zip(rows, (1, 1, 1.25))))
    found = calibrate(tmp_path)
    errors = found.family_errors
    assert {name: own.rows for name, own in errors.items()} == {"Ant": 2, "Bee": 1}
    assert errors["Ant"].cross_validated == pytest.approx(0.25, abs=0.02)
    assert errors["Bee"].cross_validated == pytest.approx(0.2, abs=0.02)
    each_once = (errors["Ant"].cross_validated + errors["Bee"].cross_validated) / 2
    assert found.headline == (2, 3, pytest.approx(each_once), 1)


def test_whole_models_do_not_bend_a_constant_that_a_table_of_operations_measures(tmp_path):
    (tmp_path / "gather_scatter.csv").write_text(HEADER + "gather,16,64,32,2000")
    alone = calibrate(tmp_path).constants
    rows = (f"{model},bow,fp16,1,1,32,2,64,50,16,,1000\n" for model in ("Ant", "Bee", "Cat"))  # far too slow
    (tmp_path / "inference.csv").write_text(INFERENCE + "".join(rows))
    together = calibrate(tmp_path).constants
    assert together["product_cycles"] > 2 * alone["product_cycles"]
    assert together["gather_cycles"] < 1.2 * alone["gather_cycles"]


def test_each_configuration_is_planned_once_and_the_first_folder_with_a_table_gives_it(tmp_path, monkeypatch):
    rows = {"mine": ["gather,16,64,32,900", "gather,16,64,32,950", "gather,64,64,32,990"], "other": ["x"]}
    for name, lines in rows.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "gather_scatter.csv").write_text(HEADER + "\n".join(lines))
    planned, plan = [], RebuiltRun.plan
    monkeypatch.setattr(RebuiltRun, "plan", lambda run: planned.append(run) or plan(run))
    assert calibrate(tmp_path / "mine", tmp_path / "other").errors["gather_scatter"].rows == 3
    assert len(planned) == 2


@pytest.mark.parametrize("model", ["", "\x1b[32mBee"])
def test_a_model_needs_a_name_that_can_be_printed(tmp_path, model):
    (tmp_path / "inference.csv").write_text(f"{INFERENCE}{model},bow,fp16,1,1,32,2,64,50,16,,9")
    with pytest.raises(ValueError, match=r"line 2.*'model'.*not a name"):
        read_cases([tmp_path])


def test_a_misspelt_setting_is_named(tmp_path):
    (tmp_path / "inference.csv").write_text(
        INFERENCE + 'A,bow,fp16,1,1,32,2,64,50,16,"{""wide_norm"": true}",9'
    )
    with pytest.raises(ValueError, match=r"line 2.*wide_norm"):
        read_cases([tmp_path])


def test_a_decoder_does_a_tokens_products_for_each_place_of_its_cache(tmp_path):
    header = "model,system,layers_per_ipu,hidden,heads,ffn,vocab,dtype,batch,cache_len,value\n"
    (tmp_path / "decoding.csv").write_text(header + "A,c600,0 1 1,256,4,1024,512,fp16,2,8,0.5")
    (case,) = read_cases([tmp_path])
    assert case.seconds == pytest.approx(8 * 0.5e-3)
    assert case.run.plan().flops == pytest.approx(8 * 2 * 2 * (2 * 12 * 256**2 + 256 * 512), rel=0.03)


def test_the_spread_is_wide_for_the_work_whose_rows_err():
    errors = np.random.default_rng(0).uniform(-1, 1, 400) * np.repeat([0.1, 0.4], 200)
    shares = [dict.fromkeys(WAITS, 0) | {name: 1} for name in np.repeat(["products", "off chip"], 200)]
    spreads = fit_spreads(shares, np.exp(errors), np.ones(400))
    four_in_five = 0.8 * np.array([0.1, 0.4]) + MARGIN
    assert [spreads["products"], spreads["off chip"]] == pytest.approx(four_in_five, abs=0.04)


def test_it_recovers_the_efficiency_of_a_known_a100(tmp_path):
    sides = 108 * 128, 2 * 108 * 128  # aligned, and whole waves
    rows = "".join(f"matmul,{side},{2 * side**3 / 156e12}\n" for side in sides)
    (tmp_path / "a100_gnn_ops.csv").write_text("op,side,value\n" + rows)
    found = calibrate(tmp_path)
    assert found.a100_constants["product_efficiency"] == pytest.approx(0.5, rel=0.01) and not found.constants


def test_a_folder_without_tables_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"none of matmul\.csv"):
        calibrate(tmp_path)


@pytest.mark.shared
def test_the_shipped_constants_are_reproduced(optimized):
    found = calibrate(ROOT / "benchmarks/measurements", ROOT.parent / "shared/measurements")
    assert found.constants == pytest.approx(FITTED, rel=0.1)
    assert found.spreads == pytest.approx(SPREADS, rel=0.25)
    assert found.a100_constants == pytest.approx(
        {name: getattr(A100, name) for name in a100.CONSTANTS}, rel=0.05
    )
    assert not any(errors.refused for errors in found.errors.values())
