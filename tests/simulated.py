"""Made-up runs whose true answers are known: in memory, as run folders, and as a peer's logs."""

import json
import math
import random

import yaml

from gpt_speedrun.harness.analysis.groups import Group
from gpt_speedrun.harness.analysis.runs import Point, Run
from gpt_speedrun.harness.plan import validation_gap
from gpt_speedrun.harness.summary import outcome

SLOPE = 0.4  # the loss falls by this for each factor of e in steps


def curve(steps=100, pace=0.1, offset=0.0, every=10):
    """With no offset, the loss is 3 at step 100."""
    marks = sorted({*range(every or steps, steps, every or steps), steps})
    return [Point(0, 0.0, 9.0), *(Point(s, s * pace, 3 + offset - SLOPE * math.log(s / 100)) for s in marks)]


def noisy_group(name, rng, seeds, pace=0.1, offset=0.0, **options):
    runs = [
        Run(name, curve(pace=pace * rng.lognormvariate(0, 0.03), offset=rng.gauss(offset, 0.01), **options), seed=seed)
        for seed in seeds
    ]
    return Group(name, runs)


def write_run(folder, points, settings=None, status="finished", target=3.05, **facts):
    rows = [{"step": p.steps, "train_seconds": p.seconds, "tokens": p.steps, "val_loss": p.loss} for p in points]
    facts = {"val_fingerprint": "abc", "world_size": 1, "hardware": {"device": "CPU"}} | facts
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.dump(settings or {}, Dumper=yaml.CSafeDumper))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "summary.json").write_text(json.dumps({"format": 1, **outcome(rows, status, target), **facts}))
    return folder


class Trainer:
    """Stands in for the launcher. `offset` gives a config's loss from its settings; None is a divergence."""

    def __init__(self, offset=lambda settings: 0.0, noise=0.005, stop_at=None):
        self.offset, self.noise, self.stop_at, self.launched = offset, noise, stop_at, []

    def __call__(self, settings, folder, lane=None):
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        if len(self.launched) == self.stop_at:
            write_run(folder, curve(1), settings, "interrupted")
            raise KeyboardInterrupt
        self.launched.append(settings)
        rng, offset = random.Random(f"{folder.name} {settings['train.steps']}"), self.offset(settings)
        pace = 0.1 * rng.lognormvariate(0, 0.01)
        every = validation_gap(settings["train.steps"], settings["train.val_every"])
        points = curve(settings["train.steps"], pace, rng.gauss(offset or 0, self.noise), every)
        write_run(folder, points, settings, "diverged" if offset is None else "finished")


PEER_SOURCE = """import torch
print0(f"step:{step}/{train_steps} val_loss:{val_loss:.4f} train_time:{training_time_ms:.0f}ms step_avg:{x:.2f}ms")
# an old result: step:10/10 val_loss:1.0000 train_time:1ms
print0("=" * 100)
"""


def peer_log(points, track=3, steps=None, header=""):
    lines = [header] if header else []
    for step, seconds, loss in points:
        time = f"{seconds:.3f}s" if track == 3 else f"{1000 * seconds:.0f}ms"
        lines.append(f"step:{step}/{steps or points[-1][0]} train_time:{time} step_avg:nanms")
        lines.append(f"step:{step}/{steps or points[-1][0]} val_loss:{loss:.5f} train_time:{time} step_avg:nanms")
    return "\n".join(lines) + "\n"
