"""Run every GPU test and measure every GPU figure, the most valuable first. Needs a checkout and a GPU.

speedrun check-gpu                                          the parts that need no data
speedrun check-gpu data.source=TRAIN data.val_source=VAL    the GPU track too
speedrun check-gpu --minutes 9.5                            stop by then; the same command goes on
speedrun check-gpu tests step                               only these parts
speedrun check-gpu --rehearse                               every part, tiny, on the CPU

Settings apply to every run. Each figure goes to figures.jsonl at once, and a finished run is not repeated.

compile   fill the compiler's caches for the other parts, side by side
step      tokens a second and MFU of baselines/track3, in bf16 and in FP8
fineweb   a short run of fineweb_simple, on all GPUs
idle      the share of a gpu_track step in which the card is idle
nccl      two ranks on one card, against one rank
peer      tune baselines/track3 on the GPU track, and run the seeds that set the target
entry     the same for gpu_track, against that target
fp8       the loss of the peer's seeds in FP8
graphs    baselines/track3 and gpu_track as CUDA graphs
start     seconds to the first step after an edit, and with nothing compiled
whole     the start and the speed of baselines/track3 compiled whole, not by blocks
tests     the kernels against float64, and whole steps
kernels   each kernel beside its compiled twin
optim     the optimizers' steps, and what track3_soap adds to baselines/track3
"""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpt_speedrun.scripts._checkout import require_checkout
from gpt_speedrun.scripts._racing import at_least


def arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [PART ...] [key=value ...] [options]"
    parser.add_argument("word", nargs="*", metavar="PART", help="parts, and settings")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: logs/check-gpu, or logs/check-gpu-rehearsal")
    parser.add_argument("--seeds", type=at_least(2), default=2, metavar="N", help="for the GPU track (default: 2)")
    parser.add_argument("--minutes", type=float, default=math.inf, metavar="N", help="stop by then (default: no limit)")
    parser.add_argument("--rehearse", action="store_true", help="run the parts on the CPU, with tiny models")


def run(args: Namespace) -> None:
    require_checkout("check-gpu")
    from gpt_speedrun.bench.gpu.check import check

    check(args)
