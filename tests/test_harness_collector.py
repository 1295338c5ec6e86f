"""The garbage collector's settings, in a real process."""

import sys

import pytest
from running import run

PROGRAM = """
import atexit, gc, sys
from gpt_speedrun.harness.collector import skip_last_collection

atexit.register(lambda: print(gc.get_freeze_count() > 1000))
skip_last_collection()
sys.modules[sys.argv[1]] = sys
"""


@pytest.mark.parametrize(("loaded", "skipped"), [("torch", True), ("triton", False)])
def test_the_last_collection_is_skipped_unless_triton_would_report_leaks(loaded, skipped):
    assert run(sys.executable, "-c", PROGRAM, loaded).stdout.strip() == str(skipped)
