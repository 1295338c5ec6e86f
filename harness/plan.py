"""What each step of a run does: its batch, window and softmax, and whether it logs, validates or saves."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from .config import TrainConfig
from .errors import UsageError


@dataclass(frozen=True)
class Stage:
    """A stretch of steps with the same shapes."""

    start: int  # its first step, counting from 0
    first_row: int  # how many rows were trained on before it
    rows: int  # in each of its steps, over all ranks
    window: int
    candidates: int  # 0 is the whole vocabulary
    lr_scale: float


def split(rows: range, parts: int) -> list[range]:
    """`rows` in consecutive parts whose sizes differ by at most one."""
    return [rows[len(rows) * i // parts : len(rows) * (i + 1) // parts] for i in range(parts)]


def micro_batches(rows: range, rank: int, ranks: int, most: int) -> list[range]:
    """One rank's share of `rows`, in as few passes of at most `most` rows as there can be."""
    share = split(rows, ranks)[rank]
    return split(share, -(-len(share) // most))


def validation_gap(steps: int, val_every: int | None) -> int:
    return -(-steps // 10) if val_every is None else val_every


class Plan:
    def __init__(self, config: TrainConfig, vocab_size: int, ranks: int) -> None:
        self.config, self.stages = config, list[Stage]()
        steps, schedules = config.steps, (config.batch_ramp, config.windows, config.candidates)
        starts = {-(-steps * i // len(values)) for values in schedules for i in range(len(values))}
        for start in sorted(starts - {steps}):
            multiple, window, candidates = (values[start * len(values) // steps] for values in schedules)
            rows = max(1, round(multiple * config.batch_tokens / config.seq_len))
            if rows < ranks:
                enough = -(-ranks // multiple) * config.seq_len
                raise UsageError(
                    f"a batch of {rows} row(s) of {config.seq_len} tokens cannot be split over {ranks} ranks; "
                    f"train.batch_tokens={enough:.0f} would work"
                )
            first_row = self.rows(start).start if self.stages else 0
            sampled = int(candidates) if candidates < vocab_size else 0
            self.stages.append(Stage(start, first_row, rows, int(window), sampled, multiple**0.5))

    def stage(self, step: int) -> Stage:
        return self.stages[bisect_right(self.stages, step, key=lambda stage: stage.start) - 1]

    def rows(self, step: int) -> range:
        """The rows of the training data that step `step`, counted from 0, reads."""
        stage = self.stage(step)
        first = stage.first_row + (step - stage.start) * stage.rows
        return range(first, first + stage.rows)

    def tokens(self, done: int) -> int:
        """Tokens trained on in the first `done` steps."""
        return self.rows(done).start * self.config.seq_len

    def mean(self, figure: Callable[[Stage], float]) -> float:
        """The mean of `figure` over all the run's tokens."""
        ends = [stage.first_row for stage in self.stages[1:]] + [self.rows(self.config.steps).start]
        return sum(figure(s) * (end - s.first_row) for s, end in zip(self.stages, ends, strict=True)) / ends[-1]

    def validates(self, done: int) -> bool:
        return self.due(done, validation_gap(self.config.steps, self.config.val_every))

    def due(self, done: int, every: int) -> bool:
        """Whether something done at the end and every `every` steps (never, if 0) follows step number `done`."""
        return done == self.config.steps or (every > 0 and done % every == 0)
