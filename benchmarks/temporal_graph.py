"""Peak host memory of `ipujax train tgn` on a generated file of random events.

    python benchmarks/temporal_graph.py [--events 1000000] [--nodes 100000] [--features 0] [--steps 200]

Without features the file is a list as SNAP publishes them, and with features it is in JODIE's form. The run
has a process of its own, and includes the export and the evaluation, which replays every event. The exit code
is 1 if that process peaks at 2 GB or more.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LIMIT_BYTES = 2e9
JODIE_HEADER = "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n"


def write_events(folder: Path, events: int, nodes: int, features: int) -> Path:
    rng = np.random.default_rng(0)
    pairs = rng.integers(nodes // 2 if features else nodes, size=(events, 2)).tolist()
    # Seventeen digits, as in the published files. A few distinct rows are as costly to read as many.
    vectors = [",".join(map(repr, row)) for row in rng.normal(size=(64, features)).tolist()]
    path = folder / ("events.csv" if features else "events.txt")
    with path.open("w") as file:
        file.write(JODIE_HEADER if features else "# Random events\n")
        for row, (source, target) in enumerate(pairs):
            if features:
                file.write(f"{source},{target},{7 * row}.0,0,{vectors[row % len(vectors)]}\n")
            else:
                file.write(f"{source} {target} {10**9 + 7 * row}\n")
    return path


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in dict(events=1_000_000, nodes=100_000, features=0, steps=200).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, run = write_events(Path(folder), args.events, args.nodes, args.features), Path(folder) / "run"
        command = ["train", "tgn", "--data", path, "--steps", str(args.steps), "--out", run, "--quiet"]
        subprocess.run([sys.executable, "-m", "ipujax", *command], check=True, stdout=subprocess.DEVNULL)
        file_bytes, auc = path.stat().st_size, json.loads((run / "result.json").read_text())["test_auc"]
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"file {file_bytes / 1e6:,.0f} MB, peak {peak_bytes / 1e6:,.0f} MB, test AUC {auc:.3f}")
    print(f"{usage.ru_utime + usage.ru_stime:.0f} CPU seconds")
    return int(peak_bytes >= LIMIT_BYTES)


if __name__ == "__main__":
    sys.exit(main())
