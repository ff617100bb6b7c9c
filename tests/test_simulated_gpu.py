"""The GPU's tests on the simulated device, which needs a process of its own."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_gpus_tests_pass_on_the_simulated_device(request):
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "--simulated-gpu", "tests/gpu"]
    command += ["--slow"] * request.config.getoption("--slow")
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50
