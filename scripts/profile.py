"""Show where a training step's time goes, and write a Chrome trace of it.

On several ranks: torchrun --nproc_per_node N -m gpt_speedrun.scripts profile CONFIG
"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.run_folder import new_folder_name

UNTRACED = 2  # the first steps, in which the optimizers arrange their state


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="*", metavar="CONFIG", help="a YAML file or a recipe; then key=value settings")
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="steps to average over (default: 20)")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="where the trace goes (default: under logs/)")


def run(args: Namespace) -> None:
    config = load(args.config)
    if args.steps < 1:
        raise UsageError(f"--steps is {args.steps}; it must be at least 1")
    if args.trace and args.trace.is_dir():
        raise UsageError(f"--trace {args.trace} is a folder; name a file, such as {args.trace / 'trace.json'}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's own chatter
    from torch.profiler import profile, record_function

    from gpt_speedrun import train_gpt
    from gpt_speedrun.harness.profile import STEP, idle_share, phase_table
    from gpt_speedrun.harness.progress import say
    from gpt_speedrun.harness.ranks import Ranks

    with Ranks.from_environment().connected() as ranks, train_gpt.set_up(config, ranks) as parts:
        train_gpt.warm_up(parts)
        samplers = train_gpt.count_tokens(parts, 0)
        steps = [min(step, config.train.steps - 1) for step in range(UNTRACED + args.steps)]
        for step in steps[:UNTRACED]:
            train_gpt.train_step(parts, samplers, step)
        ranks.synchronize()
        with profile() as trace, record_function(STEP):
            for step in steps[UNTRACED:]:
                train_gpt.train_step(parts, samplers, step)
            ranks.synchronize()
        if ranks.rank == 0:
            path = args.trace or new_folder_name().with_suffix(".trace.json")
            path.parent.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(path))
            on_gpu = ranks.device.type == "cuda"
            say(phase_table(trace, args.steps, on_gpu))
            if on_gpu and (idle := idle_share(path)) is not None:
                say(f"The card is idle for {idle:.1%} of the step.")
            say(f"Trace, for ui.perfetto.dev: {path}")
