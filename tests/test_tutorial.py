"""Follow docs/tutorial.md: save its files, run its commands, and expect the lines that it shows."""

import json
import re
import runpy
import shlex
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from ipujax import OutOfTileMemory
from ipujax.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")
FILES = dict(re.findall(r"Save this as `(.+?)`:\n\n```python\n(?s:(.*?))```", PAGE))
COMMANDS = re.findall(r"```console\n\$ (.*)\n(?s:(.*?))```", PAGE)
FAILURES = "OutOfTileMemory", "DOES NOT FIT", "Nothing fits"


def wording(line):
    """Figures follow the cost model, and so does the order of the categories in a tile."""
    line = re.sub(r"\d[\d,.]*(e-\d+)?", "N", line)
    return sorted(line.replace(":", ",").split(", ")) if line.startswith("In all:") else line


def follow(run, commands, folder):
    for name, source in FILES.items():
        (folder / name).write_text(source, "utf-8")
    for command, shown in commands:
        status, output = run(shlex.split(command))
        assert status == any(failure in shown for failure in FAILURES), f"{command}\n{output}"
        lines = map(wording, output.splitlines())  # an iterator, so the lines must come in order
        for line in shown.splitlines():
            assert line == "..." or wording(line) in lines, f"{command}\n{line}\nis not in\n{output}"
    return output


def test_every_block_of_the_page_is_used():
    assert 2 * (len(FILES) + len(COMMANDS)) == PAGE.count("```")
    assert PAGE.count("\n$ ") == len(COMMANDS) == 5


@pytest.mark.slow
def test_up_to_the_tuned_pipeline(tmp_path, monkeypatch, capsys):
    def run(words):
        if words[0] == "ipujax":
            status = main(words[1:])
        else:
            monkeypatch.setattr(sys, "argv", words[1:])
            with pytest.raises(OutOfTileMemory) as raised:
                runpy.run_path(words[1])
            return 1, "".join(traceback.format_exception_only(raised.value))
        out, err = capsys.readouterr()
        return status, err + out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        output = follow(run, COMMANDS[:-1], tmp_path)
    finally:
        sys.modules.pop("model", None)

    flags = next(line for line in output.splitlines() if line.strip().startswith("--system c2"))
    assert main(["estimate", "model.py:build", *shlex.split(flags), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["stage_ipus"] == [0, 1]
    assert f" 1. {report['samples_per_second']:,.0f} samples/s" in output


@pytest.mark.slow
def test_the_whole_page_in_processes_of_its_own(tmp_path):
    def run(words):
        arguments = words[1:] if words[0] == "python" else ["-m", *words]
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stderr + done.stdout

    output = follow(run, COMMANDS, tmp_path)
    got, shown = (list(map(float, re.findall(r"loss (\S+)", text))) for text in (output, COMMANDS[-1][1]))
    assert got == pytest.approx(shown, abs=2e-4) and got[1] < got[0]
    assert (tmp_path / "profile.html").is_file()
