"""Whole processes: killed while saving, several at once on loopback, and the scripts that users copy."""

import socket
import time
from pathlib import Path

import pytest
from train.samples import assert_same_run, finish, saved_steps, small_system, start

from ipujax.train import train

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parents[2] / "training"
AS_HERE = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # compile as the tests' own process does

# The arrays of step 4 are on disk, and the rename that would commit them never happens.
KILLED_IN_MID_SAVE = """
import os, signal, sys
from ipujax.cli import main

def watch(event, args):
    if event == "os.rename" and os.path.basename(args[1]) == "4":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main(["train", "run.yaml", "--out", "run", "--checkpoint-every", "2"])
"""


def test_a_kill_in_mid_save_loses_no_checkpoint(config, unbroken, tmp_path):
    config.save(tmp_path / "run.yaml")
    code, _, err = finish(start("-c", KILLED_IN_MID_SAVE, cwd=tmp_path, **AS_HERE))
    assert code == -9, err
    assert saved_steps(tmp_path / "run") == [2] and list((tmp_path / "run/checkpoints").glob("4.*"))
    result = train(config, tmp_path / "run", resume=True, progress=False)
    assert result.metrics["measured_steps"] == 4
    assert_same_run(tmp_path / "run", unbroken.directory)
    assert not list((tmp_path / "run/checkpoints").glob("4.*"))


def test_a_disk_that_fills_between_checkpoints_ends_the_run(config, tmp_path):
    config.replace(steps=10**6, checkpoint_every=10**6).save(tmp_path / "run.yaml")
    script = (
        "import resource; from ipujax.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000));"
        "raise SystemExit(main(['train', 'run.yaml', '--quiet']))"
    )
    code, _, err = finish(start("-c", script, cwd=tmp_path, JAX_ENABLE_COMPILATION_CACHE="0"), timeout=100)
    assert code == 1 and "Traceback" not in err, err
    assert "could not write the logs" in err and "File too large" in err


# The second process dies as it begins to read its first checkpoint back, while the first does the same.
KILLED_IN_MID_READ = """
import os, signal, sys
from ipujax.cli import main

def watch(event, args):
    if event == "open" and "checkpoints/5/" in str(args[0]) and sys.argv[-1] == "1":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
raise SystemExit(main(sys.argv[1:]))
"""


def start_two(cwd, *flags, program=("-m", "ipujax")):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*program, "train", "run.yaml", "--out", "run", "--coordinator", address, "--processes", 2]
    return [start(*command, *flags, "--process-id", i, cwd=cwd, **AS_HERE) for i in range(2)]


def kill_one_of_two(config, tmp_path, killed, program=None):
    """Once there is a checkpoint, unless the `program` sees to it. The other must then fail, and say why."""
    config = config.replace(system=small_system(2), replicas=2, holdout=0.2, steps=10**6, checkpoint_every=5)
    config.save(tmp_path / "run.yaml")
    run, processes = tmp_path / "run", start_two(tmp_path, program=program or ("-m", "ipujax"))
    try:
        deadline = time.monotonic() + 200
        while not saved_steps(run) and time.monotonic() < deadline and processes[0].poll() is None:
            time.sleep(0.1)
        if not program:
            processes[killed].kill()
        code, _, err = finish(processes[1 - killed], timeout=100)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert code not in (0, -9) and "Traceback" not in err, err
    # If JAX's coordination service notices first, it ends the process with a message of its own.
    assert "lost contact with another process" in err or "another task died" in err, err
    return config, run


def test_losing_the_coordinator_ends_the_other_process(config, tmp_path):
    _, run = kill_one_of_two(config, tmp_path, killed=0)
    assert saved_steps(run)


def test_two_processes_give_the_one_device_result_even_after_one_is_killed(config, tmp_path):
    config, run = kill_one_of_two(config, tmp_path, killed=1, program=("-c", KILLED_IN_MID_READ))
    steps = saved_steps(run)[-1] + 7
    results = [finish(process) for process in start_two(tmp_path, "--resume", "--steps", steps)]
    assert [code for code, _, _ in results] == [0, 0], results
    assert "test_accuracy" in results[0][1] and "test_accuracy" not in results[1][1]
    train(config.replace(steps=steps), tmp_path / "alone", progress=False)
    assert_same_run(run, tmp_path / "alone", 1e-4)


def test_eight_devices_give_the_one_device_result(config, tmp_path):
    config = config.replace(system=small_system(8), replicas=8, batch_size=8, holdout=0.2)
    config.save(tmp_path / "run.yaml")
    script = (
        "from ipujax.cli import main; from ipujax.train.loop.devices import ReplicaDevices;"
        "assert ReplicaDevices(8).mesh.size == 8;"
        "raise SystemExit(main(['train', 'run.yaml', '--out', 'run']))"
    )
    code, _, err = finish(start("-c", script, cwd=tmp_path, JAX_NUM_CPU_DEVICES="8"))
    assert code == 0, err
    train(config, tmp_path / "alone", progress=False)
    assert_same_run(tmp_path / "run", tmp_path / "alone", 1e-4)


def test_the_gcn_script_learns(tmp_path):
    code, out, err = finish(start(SCRIPTS / "train_gcn.py", "--steps", 50, cwd=tmp_path))
    assert code == 0, err
    assert float(out.split()[-1]) > 0.8


def test_the_bert_script_learns(tmp_path):
    code, out, err = finish(start(SCRIPTS / "train_bert.py", "--steps", 8, cwd=tmp_path))
    assert code == 0, err
    assert float(out.split()[-1]) < 8.0  # guessing among 4,096 tokens gives 8.3


def test_the_decoder_script_learns_in_shards(tmp_path):
    code, out, err = finish(start(SCRIPTS / "train_decoder.py", "--steps", 8, cwd=tmp_path))
    assert code == 0, err
    assert "shards=4" in out and float(out.split()[-1]) < 8.0
