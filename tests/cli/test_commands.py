"""The command as a user meets it: help, JSON, exit codes and messages."""

import asyncio
import csv
import io
import json
import sys

import pytest
from train.samples import TINY_BERT, finish, graph_config, start, write_graphs

from ipujax import __version__
from ipujax.cli import COMMANDS, main
from ipujax.cli.train import _unless_abandoned_write
from ipujax.train import RunConfig

MODELS = """
import jax, jax.numpy as jnp, optax, ipujax
x = jax.ShapeDtypeStruct((64, 64), jnp.float32)
def product(): return jnp.matmul, (x, x)
def wrapped(): return ipujax.jit(jnp.matmul, system="gc2"), (x, x)
def training(): return lambda w, rows: (rows @ w).sum(), optax.sgd(0.1), x, x
def nothing(): return 3
def broken(): return lambda y: y + undefined, (x,)
def noisy():
    print("building")
    return lambda w, rows, key: (rows @ w * jax.random.normal(key)).sum(), *training()[1:], jax.random.key(0)
"""


@pytest.fixture
def ipujax(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty directory, and returns its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    (tmp_path / "my_models.py").write_text(MODELS)

    def run(line, *more):
        try:
            code = main([*line.split(), *more])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    yield run
    sys.modules.pop("my_models", None)


def test_help_and_systems_import_no_jax(tmp_path):
    for arguments in ("--help", "systems"):
        code, out, err = finish(start("-X", "importtime", "-m", "ipujax", arguments, cwd=tmp_path))
        imported = {line.split()[-1] for line in err.splitlines()}
        assert code == 0 and out and "ipujax.cli" in imported and "jax" not in imported


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example_and_json(ipujax, command):
    code, out, _ = ipujax(f"{command} --help")
    assert code == 0 and f"  ipujax {command}" in out.partition("example:")[2] and "--json" in out


def test_version(ipujax):
    assert ipujax("--version")[:2] == (0, f"ipujax {__version__}\n")


def test_no_command_passes_on_a_terminal_escape(ipujax, tmp_path):
    (tmp_path / "chip.yaml").write_text('name: "a\\e[2Jb"')
    assert r"a\x1b[2Jb" in ipujax("systems chip.yaml")[1]
    assert r"\x1b[2J.yaml" in ipujax("train \x1b[2J.yaml")[2]


def test_json_never_overwrites_an_input(ipujax, tmp_path):
    (tmp_path / "new.json").write_text("mine")
    code, _, err = ipujax("predict run new.json --json ./new.json")
    assert code == 1 and "would overwrite" in err and (tmp_path / "new.json").read_text() == "mine"


def test_predictions_stay_text_in_a_table(ipujax, tmp_path):
    (tmp_path / "in.csv").write_text("text,label\ngood,=SUM(A1)\nbad,-1\n")
    RunConfig(data="in.csv", steps=1, batch_size=2, **TINY_BERT).save("run.yaml")
    assert ipujax("train run.yaml --out run")[0] == 0
    shown = {
        '"Best buy': '"Best buy',
        "=1+1": "'=1+1",
        "-great": "'-great",
        "+1+1": "'+1+1",
        " @cmd": "'@cmd",
        "-1.5": "-1.5",
        "a\tb\nc": "a b c",
        "\x1b[2J\x9b\u202eé": r"\x1b[2J\x9b\u202eé",
    }
    flags = [f"--text={text}" for text in shown]
    rows = list(csv.reader(io.StringIO(ipujax("predict run", *flags)[1]), delimiter="\t"))
    assert [text for text, _, _ in rows] == list(shown.values())
    assert {label for _, label, _ in rows} <= {"'=SUM(A1)", "-1"}
    exact = json.loads(ipujax("predict run", *flags, "--json")[1])["predictions"]
    assert [answer["text"] for answer in exact] == list(shown)


def test_systems(ipujax):
    assert "bow-pod256" in ipujax("systems")[1]
    assert json.loads(ipujax("systems --json")[1])["systems"]["bow-pod16"]["ipus"] == 16
    assert "1216" in ipujax("systems gc2")[1]


def test_train_resume_estimate_and_predict(ipujax, tmp_path):
    graph_config(write_graphs(tmp_path / "graphs.npz"), holdout=0.2).save("run.yaml")
    code, out, err = ipujax("train run.yaml --steps 3 --json result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    assert code == 0 and "Fits on" in out and "modeled" in err and "loss" in err
    assert result["steps"] == 3 and 0 <= result["test_accuracy"] <= 1 and result["directory"] == "runs/gcn-1"

    assert json.loads(ipujax("train runs/gcn-1 --resume --steps 4 --json")[1])["measured_steps"] == 1
    assert (
        json.loads(ipujax("estimate runs/gcn-1 --json")[1])["step_seconds"]
        == result["report"]["step_seconds"]
    )
    assert len(ipujax("predict runs/gcn-1 graphs.npz")[1].splitlines()) == 30
    assert "does not apply to model gcn" in ipujax("predict runs/gcn-1 graphs.npz --sequence-length 8")[2]


def test_estimate_takes_a_users_function(ipujax):
    def report(line):
        code, out, _ = ipujax(f"estimate {line} --json")
        assert code == 0
        return json.loads(out)

    assert report("my_models:product")["flops"] == pytest.approx(2 * 64**3, rel=0.1)
    assert (
        report("my_models.py:wrapped")["step_seconds"]
        == report("my_models:product --system gc2")["step_seconds"]
    )
    assert (
        "16 x 2 micro-batches x 2 replicas"
        in ipujax("estimate my_models:training --system m2000 --micro-batches 2 --replicas 2")[1]
    )


@pytest.mark.parametrize("command", ["estimate", "tune"])
def test_a_users_function_may_print_and_give_a_key(ipujax, command):
    code, out, err = ipujax(f"{command} my_models:noisy --micro-batches 2 --json")
    assert code == 0 and json.loads(out) and "building" in err


def test_output_survives_a_narrow_encoding(monkeypatch, tmp_path):
    (tmp_path / "chip.yaml").write_text("name: café", "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["systems", str(tmp_path / "chip.yaml")]) == 0 and rb"caf\xe9" in written.getvalue()


def test_estimate_takes_a_hugging_face_folder_and_fails_if_it_does_not_fit(ipujax, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(sizes))
    code, out, _ = ipujax("estimate model --json --system", "{base: bow, tiles: 2}")
    assert code == 1 and json.loads(out)["fits"] is False


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("", 2, "COMMAND"),
        ("train bert --epoch 2", 2, "Did you mean '--epochs'"),
        ("train brt", 1, "Did you mean 'bert'"),
        ("train absent.yaml", 1, "absent.yaml: no such file"),
        ("train bert --epochs two", 1, "epochs must be a whole number"),
        ("train bert --data absent.csv", 1, "absent.csv: no such file"),
        ("train bert --task node", 1, "must be mlm or classification or multilabel or regression"),
        ("train gnn --system bow-pod5", 1, "bow-pod4"),
        ("train gnn --replicas 2", 1, "IPU"),
        ("train gnn --resume", 1, "give --out"),
        ("train runs/absent --resume", 1, "runs/absent is not a run's directory"),
        ("train gnn --json absent/result.json", 1, "a directory that exists"),
        ("train gnn --sequence-length 64", 1, "--sequence-length does not apply to model gnn"),
        ("train gnn --positions", 1, "--positions does not apply to model gcn"),
        ("train gcn --heads 2", 1, "--heads does not apply to model gcn"),
        ("train bert --pack-nodes 9", 1, "--pack-nodes does not apply to model bert"),
        ("train bert --task span --no-packing", 1, "--packing does not apply to task span"),
        ("train gin --folds 3 --holdout 0.2", 1, "--holdout does not apply to cross-validation"),
        ("estimate bert --directed", 1, "--directed does not apply"),
        ("tune bert --directed", 1, "--directed does not apply"),
        ("estimate bert --layers 1e9", 1, "layers must be at most 1,024"),
        ("train bert --vocab-size 1e10", 1, "vocab_size must be at most"),
        ("train gnn --processes 2", 1, "go together"),
        ("predict . --text hello --offload optimizer", 1, "to predict, --offload is auto"),
        ("predict . --text hello", 1, "not the directory of a training run"),
        ("predict . --sequence-length 8 texts.txt", 1, "not the directory of a training run"),
        ("predict .", 1, "either an INPUT file"),
        ("estimate absent:build", 1, "cannot import absent"),
        ("estimate my_models:absent", 1, "has no function 'absent'"),
        ("estimate my_models:nothing", 1, "must return (fn, args)"),
        ("estimate my_models:wrapped --system bow", 1, "system cannot apply"),
        ("estimate my_models:broken", 1, "my_models.py:8: NameError"),
        ("estimate my_models.py", 1, "my_models.py:build"),
        ("estimate ./my_models:product", 1, "nor a file that ends in .py"),
        ("estimate bert --save absent/run.html", 1, "a directory that exists"),
        ("estimate bert --layers 1 --batch-size 1e12", 1, "at most 2,147,483,647"),
        ("systems --json chip.yaml", 1, "must end in .json"),
        ("systems absent", 1, "neither a file nor"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing_behind(ipujax, tmp_path, line, code, message):
    got, out, err = ipujax(line)
    assert (got, out) == (code, "") and message in err and "Traceback" not in err
    assert not (tmp_path / "runs").exists()


def test_only_a_write_that_outlived_its_event_loop_is_hidden(monkeypatch):
    shown, loop = [], asyncio.new_event_loop()
    loop.close()
    monkeypatch.setattr(sys, "__unraisablehook__", lambda unraisable: shown.append(unraisable.exc_type))
    monkeypatch.setattr(sys, "unraisablehook", _unless_abandoned_write)
    for finalizer in (lambda _: loop.call_soon_threadsafe(print), lambda _: 1 / 0):
        type("Dying", (), {"__del__": finalizer})()
    assert shown == [ZeroDivisionError]
