from pathlib import Path

import pytest

import ipujax
from ipujax.analysis.validation.calibration import CONSTANTS, calibrate
from ipujax.analysis.validation.measurements import read_cases
from ipujax.hardware import FITTED

HEADER = "op,num_inputs,num_features,num_outputs,value\n"


def test_it_recovers_the_constants_of_a_known_machine(tmp_path):
    rows = [f"scatter_add,{inputs},64,{outputs}," for inputs in (16, 64) for outputs in (32, 4096, 32768)]
    (table := tmp_path / "gather_scatter.csv").write_text(HEADER + "".join(f"{row}1\n" for row in rows))
    truth = {name: constant.start for name, constant in CONSTANTS.items()} | {"scatter_word_cycles": 12}
    cycles = [case.plan(**truth).step_seconds() * 1.85e9 for case in read_cases(tmp_path)]
    table.write_text(HEADER + "".join(f"{row}{count}\n" for row, count in zip(rows, cycles)))

    found = calibrate(tmp_path)
    assert found.constants["scatter_word_cycles"] == pytest.approx(12, rel=0.05)
    assert found.constants["amp_block_cycles"] == truth["amp_block_cycles"]  # no row bears on it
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
        read_cases(tmp_path)


def test_a_table_as_a_german_spreadsheet_saves_it(tmp_path):
    (tmp_path / "MatMul.CSV").write_text("dtype;m;k;n;value\nfp16;1000;1000;1000;2,5\n")
    assert [case.seconds for case in read_cases(tmp_path)] == [pytest.approx(2e9 / 2.5e12)]


def test_a_misspelt_place_of_the_optimizer_is_not_taken_for_the_chip(tmp_path):
    (tmp_path / "transformers.csv").write_text(
        "model,system,layers_per_ipu,hidden,heads,vocab,seq_len,head,predictions,micro_batch,micro_batches,"
        "replicas,optimizer,optimizer_state,memory_proportion,value\n"
        "Small,bow-pod4,1 1,64,2,100,16,span,0,2,4,1,adam,streamed,0.25,1000\n"
    )
    with pytest.raises(ValueError, match=r"line 2.*not one of streaming, onchip"):
        read_cases(tmp_path)


def test_a_folder_without_tables_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"none of matmul\.csv"):
        read_cases(tmp_path)


@pytest.mark.shared
def test_the_shipped_constants_are_reproduced():
    found = calibrate(Path(__file__).parents[4] / "shared/measurements")
    assert found.constants == pytest.approx(FITTED, rel=0.1)
    assert not any(errors.refused for errors in found.errors.values())
