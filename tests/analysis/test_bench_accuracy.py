"""`ipujax bench accuracy` on folders made here, whose figures are inventions."""

import jax
import jax.numpy as jnp
import pytest

import ipujax
from ipujax.analysis.bench import accuracy, table
from ipujax.analysis.validation.measurements import read_cases

RUNS = (
    "id,model,chip,n_ipus,layers,hidden,micro_batch,grad_accum,replicas,optimizer,amp,config_extra,value,"
    "heads,vocab,seq_len,mask_tokens,layers_per_ipu,optimizer_state\n"
)
BERT = (
    'a,BERT-Large,Bow,8,2,32,3,8,2,LAMB,0.5,"encoder_start_ipu=1;no_attn_dropout=False;avg_seq_per_pack=2",'
    '2400,2,64,16,4,"[1,1]",onchip\n'
)
MEMORY = "kind,model,chip,n_ipus,precision,config_extra,outcome,metric,value,unit"


def tables(folder, parts=(), **files):
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text)
    return {result.name: result for result in accuracy.run(folder, parts)}


def test_errors_are_shares_of_the_measured_time(tmp_path):
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    teraflops = 2 * 256**3 / ipujax.jit(jnp.matmul).report(x, x).step_seconds / 1e12
    rows = "".join(f"fp32,256,256,256,{share * teraflops}\n" for share in (1.1, 0.7))
    results = tables(tmp_path, matmul="dtype,m,k,n,value\n" + rows)
    (summary,) = results["accuracy-summary"].rows
    errors = [summary[f"{name}_percent"] for name in ("mean_error", "bias", "worst")]
    assert errors == pytest.approx([20, -10, -30])
    assert table.save(list(results.values()), tmp_path / "out")[-1].name == "accuracy.png"


def test_a_run_is_rebuilt_and_other_models_are_left_out(tmp_path):
    runs = RUNS + BERT + "b,SchNet,Bow,2,1,8,4,3,2,Adam,,,2400,,,,,,"
    (row,) = tables(tmp_path, end_to_end=runs)["accuracy-models"].rows
    assert row["measured_ms"] == pytest.approx(1e3 * 3 * 8 * 2 * 2 / 2400)  # two sequences fill a pack
    assert (row["family"], row["verdict"]) == ("BERT", "fits")


@pytest.mark.parametrize(
    ("layout", "stage_ipus"),
    [
        ("encoder_start_ipu=1", (0, 1, 2, 0)),
        ("att_ffn_placement=[[1,[1,0]],[3,[1,1]],[0,[0,1]]]", (0, 1, 3, 0)),
    ],
)
def test_packed_bert_follows_its_layout(layout, stage_ipus, tmp_path):
    (tmp_path / "end_to_end.csv").write_text(RUNS + BERT.replace("encoder_start_ipu=1", layout))
    (case,) = read_cases([tmp_path])
    assert case.run.plan().stage_ipus == stage_ipus


def test_memory_shows_disagreement_and_never_the_estimator(tmp_path):
    rows = [
        "hardware,matmul,Bow,1,fp32,m=16384;k=16384;n=64,fits,,,",  # 1 GiB of operands
        'hardware,two chained matmuls,GC200,1,fp32,"[8,6]x[6,4]x[4,2];note",oom,bytes_on_failing_tile,7e5,B',
        "estimator,matmul,Bow,1,fp32,m=8;k=8;n=8,fits,,,",
    ]
    large, small = tables(tmp_path, memory="\n".join([MEMORY, *rows]))["accuracy-memory"].rows
    assert (large["ran_on_hardware"], large["verdict"]) == (True, "does not fit")
    assert (small["ran_on_hardware"], small["verdict"]) == (False, "fits")
    assert small["case"] == "fp32 8x6 @ 6x4 @ 4x2" and small["modeled"] < small["measured"] == 7e5


def test_nanogpt_keeps_its_parameters_and_adams_moments(tmp_path):
    header = MEMORY + ",layers,hidden,heads,vocab,seq_len,micro_batch,replicas,amp\n"
    row = "hardware,nanoGPT,Mk2,1,,attention=standard,fits,always_live_per_ipu,1,GB,1,1024,8,65,16,1,1,0.1"
    (result,) = tables(tmp_path, memory=header + row)["accuracy-memory"].rows
    one_copy = 4 * 12 * 1024**2 / 1e9
    assert 3 * one_copy < result["modeled"] < 6 * one_copy


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (BERT.replace(",3,8,", ",three,8,"), r"end_to_end.csv.*2.*three"),
        (BERT.replace("2400", "0"), "not a positive number"),
        (BERT.replace("Bow", "GC2"), "GC2"),
        (BERT.replace("[1,1]", "[1,one]"), "layers_per_ipu"),
        (BERT.replace("avg_seq_per_pack=2", ""), "no row that can be rebuilt"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tables(tmp_path, end_to_end=RUNS + row)


@pytest.mark.slow
def test_resnet_recomputes_stages_that_share_one_ipu_however_its_splits_are_spelt(tmp_path):
    row = 'a,ResNet-50,Bow,2,,,2,3,2,momentum,[0.2],"pipeline_splits=[""{}/relu""]",1,,,,,,\n'
    (tmp_path / "end_to_end.csv").write_text(RUNS + row.format("b3/5") + row.format("stage3/unit6"))
    report, other = (ipujax.Report(case.run.plan()) for case in read_cases([tmp_path]))
    assert report.stage_ipus == (0, 0) and report.step_seconds == other.step_seconds
    assert 3.5 < report.flops / 12 / 8.2e9 < 4.2  # forward, backward, and most of the forward again
