"""The `speedrun` command line. Each command is a module here with `arguments(parser)` and `run(args)`."""

import argparse
import importlib
import sys
from collections.abc import Mapping, Sequence

from gpt_speedrun.configs.schema import MISTAKES
from gpt_speedrun.harness.errors import one_line_exit
