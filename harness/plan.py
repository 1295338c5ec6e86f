"""What each step of a run does: its batch, window and softmax, and whether it logs, validates or saves."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from .config import TrainConfig
from .errors import UsageError

SPARE = 1.5  # tokens read for each one trained on, when the ends of long documents are left out


@dataclass(frozen=True)
class Stage:
    """A stretch of steps with the same shapes."""

    start: int  # its first step, counting from 0
    first_row: int  # how many rows were trained on before it
    first_token: int  # and how many tokens
    rows: int  # in each of its steps, over all ranks
    seq_len: int
    document_tokens: int  # 0 cuts the text into rows wherever they end
    window: int
    candidates: int  # 0 is the whole vocabulary
    ahead: int  # how many tokens after each target are scored too
    lr_scale: float
    loss_scale: float


def split(rows: range, parts: int) -> list[range]:
    """`rows` in consecutive parts whose sizes differ by at most one."""
    return [rows[len(rows) * i // parts : len(rows) * (i + 1) // parts] for i in range(parts)]


def micro_batches(rows: range, rank: int, ranks: int, most: int) -> list[range]:
    """One rank's share of `rows`, in as few passes of at most `most` rows as there can be."""
    share = split(rows, ranks)[rank]
    return split(share, -(-len(share) // most))


def validation_gap(steps: int, val_every: int | None) -> int:
    return -(-steps // 10) if val_every is None else val_every


def first_steps(values: Sequence[object], steps: int, parts: Sequence[float]) -> list[int]:
    """Of each of a schedule's `values`."""
    if len(values) == len(parts):
        return [round(steps * before / sum(parts)) for before in accumulate(parts[:-1], initial=0.0)]
    return [-(-steps * i // len(values)) for i in range(len(values))]


def scheduled[T](values: Sequence[T], step: int, steps: int, parts: Sequence[float]) -> T:
    return values[bisect_right(first_steps(values, steps, parts), step) - 1]


class Plan:
    def __init__(self, config: TrainConfig, vocab_size: int, ranks: int) -> None:
        self.config, self.stages = config, list[Stage]()
        rates = config.lr_ramp or [multiple**0.5 for multiple in config.batch_ramp]
        schedules = config.batch_ramp, rates, config.document_tokens, config.windows, config.candidates
        # The steps between which each weight of `ahead` fades, the farthest target's first.
        count = len(config.ahead)
        self._fades = [round(config.ahead_until * config.steps * i / max(1, count)) for i in range(count + 1)]
        starts = {start for values in schedules for start in first_steps(values, config.steps, config.parts)}
        for start in sorted({*starts, *self._fades} - {config.steps}):
            multiple, rate, longest, window, candidates = (
                scheduled(values, start, config.steps, config.parts) for values in schedules
            )
            more_rows = multiple if config.ramp_by == "rows" else 1
            rows = max(1, round(more_rows * config.batch_tokens / config.seq_len))
            if rows < ranks:
                enough = -(-ranks // more_rows) * config.seq_len
                raise UsageError(
                    f"a batch of {rows} row(s) of {config.seq_len} tokens cannot be split over {ranks} ranks; "
                    f"train.batch_tokens={enough:.0f} would work"
                )
            before = (self.rows(start).start, self.tokens(start)) if self.stages else (0, 0)
            shape = rows, config.row_length(multiple), int(longest), int(window)
            losses = int(candidates) if candidates < vocab_size else 0, sum(start < end for end in self._fades[1:])
            self.stages.append(Stage(start, *before, *shape, *losses, rate, multiple if config.sum_loss else 1.0))
        # That one rank reads in a step, or in a pass of validation.
        self.most_rows = -(-max(stage.rows for stage in self.stages) // ranks)
        self.most_tokens = max(self.most_rows * config.longest_row, config.val_row)

    def stage(self, step: int) -> Stage:
        return self.stages[bisect_right(self.stages, step, key=lambda stage: stage.start) - 1]

    def rows(self, step: int) -> range:
        """The rows of the training data that step `step`, counted from 0, reads."""
        stage = self.stage(step)
        first = stage.first_row + (step - stage.start) * stage.rows
        return range(first, first + stage.rows)

    def ahead(self, step: int) -> list[float]:
        """This step's weights on the tokens that follow each target. Only the last one is fading."""
        if not (count := self.stage(step).ahead):
            return []
        *steady, last = self.config.ahead[:count]
        start, end = self._fades[-count - 1 :][:2]
        return [*steady, last * (end - step) / (end - start)]

    def tokens(self, done: int) -> int:
        """Tokens trained on in the first `done` steps."""
        stage = self.stage(done)
        return stage.first_token + (done - stage.start) * stage.rows * stage.seq_len

    def tokens_read(self) -> int:
        """How much training text the run should have."""
        return round(self.tokens(self.config.steps) * (SPARE if any(self.config.document_tokens) else 1))

    def mean(self, figure: Callable[[Stage], float]) -> float:
        """The mean of `figure` over all the run's tokens."""
        ends = [stage.first_token for stage in self.stages[1:]] + [self.tokens(self.config.steps)]
        return sum(figure(s) * (end - s.first_token) for s, end in zip(self.stages, ends, strict=True)) / ends[-1]

    def validates(self, done: int) -> bool:
        return self.due(done, validation_gap(self.config.steps, self.config.val_every))

    def due(self, done: int, every: int) -> bool:
        """Whether something done at the end and every `every` steps (never, if 0) follows step number `done`."""
        return done == self.config.steps or (every > 0 and done % every == 0)
