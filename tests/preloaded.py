"""What the server in forking.py imports once, so that none of its children has to."""

import atexit
import gc
import importlib

TRAINER = "gpt_speedrun.train_gpt", "torch._dynamo", "torch.distributed", "omegaconf._impl", "numpy.ctypeslib"
TESTS = "pytest", "hypothesis.strategies"  # a child imports the test file of any function that it is handed

gc.set_threshold(100_000)  # as in conftest.py
for name in (*TRAINER, *TESTS):
    importlib.import_module(name)
gc.freeze()  # or a child's first collection copies every page of the server
atexit.register(gc.unfreeze)  # or Triton's bindings list each object as a leak
