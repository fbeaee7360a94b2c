"""The whole path on a pretend accelerator, which finds on a CPU the mistakes that only a GPU would punish."""

import subprocess
import sys
from pathlib import Path


def test_the_whole_path(tmp_path):
    tests = Path(__file__).with_name("on_the_accelerator.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    done = subprocess.run([*command, tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
