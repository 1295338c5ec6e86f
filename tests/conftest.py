"""Settings shared by all tests: seeded property tests, one thread each, and nothing left in the user's folders."""

import gc
import os
import sys
from contextlib import suppress

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

gc.set_threshold(100_000)  # collections take a fifth of the time of importing torch, and free little
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # their ranks would share one card; `check-gpu` runs the GPU's tests
os.environ["WANDB_MODE"] = "disabled"
with suppress(AttributeError, OSError):  # ranks outnumber cores, and take less time if none interrupts another
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPEEDRUN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def ordinary_floats():
    """A test that sets up a run in this process turns denormals off, which hypothesis refuses."""
    yield
    if "torch" in sys.modules:
        sys.modules["torch"].set_flush_denormal(False)
