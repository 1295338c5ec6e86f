"""The settings of a run: its length and batches, where it is recorded, and wandb."""

from dataclasses import dataclass, field
from typing import Literal

from .errors import UsageError


@dataclass
class RunConfig:
    # The run folder. null makes a new one under logs/. An unfinished run there is resumed.
    dir: str | None = None


@dataclass
class TrainConfig:
    # Start from these weights, with their architecture and tokenizer: a run, an export or hf:openai-community/gpt2.
    init_from: str | None = None
    # Optimizer steps. Every schedule is a fraction of this.
    steps: int = 500
    # Tokens in a row: the model's context.
    seq_len: int = 128
    # Tokens in a row of validation. null is as many as in the longest row of training.
    val_seq_len: int | None = None
    # Tokens in a step, over all ranks. A multiple of seq_len.
    batch_tokens: int = 4096
    # The most tokens that one rank takes in one forward pass. null fits it to the device. It changes only rounding.
    micro_tokens: int | None = None
    # Multiples of batch_tokens, each for an equal part of the run. Learning rates scale by their square root.
    batch_ramp: list[float] = field(default_factory=lambda: [1.0])
    # What batch_ramp multiplies: the number of rows, or seq_len.
    ramp_by: Literal["rows", "length"] = "rows"
    # Other factors on the learning rates than those square roots, each for an equal part of the run.
    lr_ramp: list[float] = field(default_factory=list)
    # Let the gradients grow with batch_ramp, as those of a summed loss do.
    sum_loss: bool = False
    # Relative lengths of the run's parts, such as [2,2,1], for each of these lists that has as many entries.
    parts: list[float] = field(default_factory=lambda: [1.0])
    # Start each row with a document, and cut documents to so many tokens, each for an equal part of the run; 0 is off.
    document_tokens: list[int] = field(default_factory=lambda: [0])
    # Attention windows in tokens, each for an equal part of the run; 0 is the whole row.
    windows: list[int] = field(default_factory=lambda: [0])
    # Sizes of the sampled softmax, each for an equal part of the run; 0 is the whole vocabulary, as in validation.
    candidates: list[int] = field(default_factory=lambda: [0])
    # Also score each prediction on the tokens after its target, with these weights, such as [0.5,0.25].
    ahead: list[float] = field(default_factory=list)
    # Fraction of the run over which those weights fade to 0 in turn, the last first.
    ahead_until: float = 0.65
    # What softmax Muon's P is made of: the batch's token counts, or the model's predictions, which cost a second pass.
    observe: Literal["counts", "predictions"] = "counts"
    # The validation loss to reach. The run always takes all its steps.
    target_loss: float | None = None
    # Steps between validations. null is a tenth of the run; 0 validates only at the start and the end.
    val_every: int | None = None
    # Steps between checkpoints. null saves every five minutes; 0 saves only at the end or on an interrupt.
    save_every: int | None = None
    # How many of the newest checkpoints stay on disk.
    keep_checkpoints: int = 2
    # Steps between records of the training loss. null is 1 on a CPU and 10 on a GPU, where each costs a sync.
    log_every: int | None = None
    # Use torch.compile. auto does when the machine has the compiler that it needs.
    compile: Literal["auto"] | bool = "auto"
    # Compile one block for all the layers, which is ready sooner than the whole model. auto does on a GPU.
    compile_blocks: Literal["auto"] | bool = "auto"
    # Replay the passes and the optimizers as CUDA graphs, on a GPU where a trial finds that right and faster.
    graphs: bool = False
    # The plainest path, for when a run crashes or hangs: no compiler, kernels, graphs or FP8, whatever else is set.
    plain: bool = False
    # The dtype of activations and matrix products. auto is bf16 where the hardware has it. Weights are always fp32.
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    # Give up kernels that add in no fixed order, so that a rerun or a resumed run is bit-identical.
    deterministic: bool = False
    # Run every shape once before the clock starts, then undo it, so that compiling is not timed.
    warm_up: bool = True

    @property
    def longest_row(self) -> int:
        """Of training."""
        return self.row_length(max(self.batch_ramp))

    @property
    def val_row(self) -> int:
        return self.val_seq_len or self.longest_row

    @property
    def context(self) -> int:
        """The longest row that the model is given."""
        return max(self.longest_row, self.val_row)

    def row_length(self, multiple: float) -> int:
        return max(1, round(multiple * self.seq_len)) if self.ramp_by == "length" else self.seq_len

    def check(self) -> None:
        least = {"steps": 1, "seq_len": 1, "batch_tokens": 1, "keep_checkpoints": 1, "log_every": 1}
        least |= {"micro_tokens": self.seq_len, "val_seq_len": 1, "val_every": 0, "save_every": 0}
        for key, bound in least.items():
            if (value := getattr(self, key)) is not None and value < bound:
                raise UsageError(f"train.{key} is {value}; it must be at least {bound}")
        if self.batch_tokens % self.seq_len:
            raise UsageError(
                f"train.batch_tokens={self.batch_tokens} cannot be split into rows of train.seq_len={self.seq_len}; "
                f"train.batch_tokens={self.batch_tokens + -self.batch_tokens % self.seq_len} would work"
            )
        for key in ("batch_ramp", "parts", "lr_ramp", "ahead"):
            if min(values := getattr(self, key), default=key in ("lr_ramp", "ahead")) <= 0:
                raise UsageError(f"train.{key} is {values}; it needs positive multiples, such as [1,2]")
        if not 0 < self.ahead_until <= 1:
            raise UsageError(f"train.ahead_until is {self.ahead_until}; it must be above 0 and at most 1, such as 0.65")
        if any(self.document_tokens) and not all(self.document_tokens):
            raise UsageError(f"train.document_tokens is {self.document_tokens}; it must be 0 throughout, or nowhere")
        if self.ramp_by == "length" and not any(self.document_tokens):
            raise UsageError("train.ramp_by=length needs train.document_tokens; train.ramp_by=rows would work")
        for key in ("windows", "candidates", "document_tokens"):
            if not (sizes := getattr(self, key)) or min(sizes) < 0:
                raise UsageError(f"train.{key} is {sizes}; it needs sizes of 0 (no limit) or more, such as [0]")
        if self.graphs and not (self.warm_up or self.plain):
            raise UsageError("train.graphs=true records its graphs in the warm-up; train.warm_up=true would work")
        if self.target_loss is not None and self.target_loss <= 0:
            raise UsageError(f"train.target_loss is {self.target_loss}; it must be positive, such as 3.28, or null")


@dataclass
class WandbConfig:
    # auto is online if you are logged in, and offline otherwise. Offline runs are kept in the run folder.
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    # The wandb project.
    project: str = "gpt-speedrun"
    # The team that owns the project. null is your default.
    entity: str | None = None
    # Runs with one group are shown together.
    group: str | None = None
