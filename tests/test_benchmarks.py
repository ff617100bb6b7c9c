import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[1] / "benchmarks" / "run.py"
COMMANDS = """
throughput --models normed --contenders loop vmap {toy}
throughput --models normed --contenders loop-channels-last distopt-es --actors 0 {toy}
peers --methods adam --data sample --seeds 1 --seconds 0.001
scaling --parts agents --algorithms pso --agents 4 --seconds 0
""".format(toy="--population 4 --batch 8 --seconds 0 --rounds 1")
# One interpreter for all the commands, since importing torch takes longer than they do.
PROGRAM = f"""
import sys
sys.path.insert(0, {str(RUN.parent)!r})
import run
for command in {COMMANDS.strip().splitlines()!r}:
    run.main([*command.split(), "--results", sys.argv[1]])
"""


@pytest.mark.slow
def test_commands_print_and_merge_their_figures(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def figures(name):
        text = (tmp_path / f"{name}.json").read_text()
        assert '"error"' not in text, text
        return json.loads(text)["figures"]

    rows = figures("throughput")["normed"]
    convolutions = 9 * 8 * 28**2 + 9 * 8 * 16 * 14**2
    assert rows.pop("model")["flops"] == 2 * 8 * (convolutions + 784 * 10)
    assert list(rows) == ["loop", "vmap", "loop-channels-last", "distopt-es"]
    assert all(row["rate"] > 0 and f"| {name} " in done.stdout for name, row in rows.items())

    (run,) = figures("peers")["sample/0.001"]["adam"]["runs"]
    assert run["val_accuracy"] == max(point["accuracy"] for point in run["curve"])

    (case,) = figures("scaling")["agents"].values()
    assert 0 < case["outside"] < 1
    assert case["candidates"] >= 4
