"""A sample of the cases in `crashes.py`. `python -m tests.recovery.crashes` runs them all."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recovery.writes import WRITES

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")


def passed_cases(*arguments):
    command = sys.executable, "-m", "tests.recovery.crashes", *arguments
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("ok")]


def test_each_write_survives_a_stop_at_a_random_step(cpu):
    assert len(passed_cases("--sample", "0")) == len(WRITES)


def test_a_commit_whose_sync_fails_or_is_cancelled_keeps_the_files_that_it_names():
    writes = "replace", "job"
    assert len(passed_cases("--commits", *writes)) == 2 * len(writes)
