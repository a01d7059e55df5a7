"""Runs tests/differential, which is in Rust, against the Kafka of this run."""

import os
import subprocess
from pathlib import Path


def test_answers_differ_from_kafkas_only_as_intended(kafka):
    command = ["cargo", "test", "--locked", "--test", "differential", "--", "--ignored"]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"WEIRLOG_TEST_KAFKA": kafka},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    assert "test result: ok. 1 passed" in done.stdout, done.stdout
