"""Which optimizer each role of parameter gets, and with what settings.

The defaults suit a model of width 128 at 4,096 tokens a step. A learning rate of 0 freezes the role.
"""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from .limits import OptimError, check_limits

__all__ = ["ROLES", "OptimConfig", "OptimError", "ScheduleConfig"]

ROLES = ("hidden", "head", "embedding", "ngram", "vector")


@dataclass
class AdamWConfig:
    # Peak learning rate.
    lr: float = 0.003
    # Decay of the first moment.
    beta1: float = 0.8
    # Decay of the second moment.
    beta2: float = 0.95
    # Added to the root of the second moment.
    eps: float = 1e-10
    # Each step shrinks the weights by lr times this.
    weight_decay: float = 0.0
    # Make up for the moments' start at zero.
    bias_correction: bool = True


@dataclass
class CautiousAdamConfig:
    # Peak learning rate.
    lr: float = 0.008
    # Decay of the first moment.
    beta1: float = 0.8
    # Decay of the second moment.
    beta2: float = 0.95
    # Added to the root of the second moment, before that is corrected for its start at zero.
    eps: float = 1e-14
    # Entries that a step already shrinks are shrunk by lr² times this.
    weight_decay: float = 0.0
    # Add up the gradients of this many steps, and then take one.
    every: int = 1


@dataclass
class RowAdamConfig:
    # Peak learning rate: about the root mean square of a touched row's step.
    lr: float = 0.8
    # Decay of a row's second moment, each time the row is touched.
    beta2: float = 0.8
    # Added to the root of the second moment.
    eps: float = 1e-10
    # Decay the second moment at every step instead, touched or not, and make up for its start at zero, as Adam does.
    decay_idle: bool = False
    # Each step shrinks a touched row by lr times this, in the entries that the step already shrinks.
    weight_decay: float = 0.0


@dataclass
class MuonConfig:
    # Peak learning rate: the step's spectral norm, before a tall matrix's factor of √(rows / columns).
    lr: float = 0.02
    # Decay of the gradient's running mean.
    momentum: float = 0.95
    # Look ahead, by mixing the newest gradient in once more.
    nesterov: bool = True
    # Each step shrinks the weights by lr times this.
    weight_decay: float = 0.0
    # Decay only the entries that the step already shrinks.
    cautious: bool = False
    # Shrink by lr² times weight_decay instead, so that the decay fades sooner than the steps.
    squared_decay: bool = False
    # The Newton-Schulz polynomials. track3 is (2, -1.5, 0.5), which needs 12 iterations.
    coefficients: Literal["polar_express", "original", "track3"] = "polar_express"
    # Newton-Schulz iterations.
    iterations: int = 5
    # What the matrix X is divided by before them: its norm, or √‖XXᵀ‖, which starts them closer.
    prescale: Literal["frobenius", "gram"] = "frobenius"
    # NorMuon: even out the step's size along the matrix's longer side.
    normuon: bool = False
    # Decay of NorMuon's second moment.
    normuon_beta: float = 0.9
    # The share that is kept of the step's component along the weights, when that would grow them.
    outward: float = 1.0
    # Lengthen each row of the step to at least lr times this times that row of the weights; 0 is off.
    row_floor: float = 0.0
    # Let only the step's component along the weights change their norm.
    pin_radius: bool = False


@dataclass
class SoapMuonConfig(MuonConfig):
    # Decay of the second moment in the eigenbasis.
    beta2: float = 0.9
    # Decay of the covariance factors; null means beta2.
    factor_beta: float | None = None
    # The least that the root of the second moment is taken to be.
    eps: float = 1e-14
    # After orthogonalizing, shorten the step in steep directions by this power of their second moment; 0 is off.
    restraint: float = 0.0
    # Steps between refreshes of the eigenbases.
    refresh_every: int = 1
    # The same for the longer side of a matrix that is not square; null means refresh_every.
    refresh_long_every: int | None = None
    # How a basis is refreshed: one power step and Householder's QR, the same by Cholesky-QR, or an eigendecomposition.
    refresh: Literal["power", "cholesky", "eigh"] = "power"
    # Refresh at every step at first, and then four times in each doubling of the steps, until that is refresh_every.
    refresh_ramp: bool = False
    # Rotate only each matrix's shorter side.
    one_sided: bool = False
    # A side longer than this is not rotated.
    max_side: int = 4096
    # Form the factors and rotate in fp32, whatever train.precision is.
    exact: bool = False
    # Fall back towards plain Muon as far as the whitened step disagrees with it. optim.groups can set this by name.
    gate: bool = False
    # Fraction of the run for which the gate stays from 0.45 to 0.85. The lower bound then fades.
    gate_fade: float = 0.5
    # Fraction of the run from which the gate has no bounds.
    gate_free: float = 0.6


@dataclass
class SoapConfig:
    # Peak learning rate, on Adam's scale; with orthogonalize, on Muon's.
    lr: float = 0.01
    # Decay of the first moment.
    beta1: float = 0.9
    # Decay of the second moment.
    beta2: float = 0.95
    # Decay of the covariance factors; null means beta2.
    factor_beta: float | None = None
    # Added to the root of the second moment.
    eps: float = 1e-12
    # Each step shrinks the weights by lr times this.
    weight_decay: float = 0.0
    # Steps between refreshes of the eigenbases.
    refresh_every: int = 10
    # How a basis is refreshed: one power step and Householder's QR, the same by Cholesky-QR, or an eigendecomposition.
    refresh: Literal["power", "cholesky", "eigh"] = "power"
    # Refresh at every step at first, and then four times in each doubling of the steps, until that is refresh_every.
    refresh_ramp: bool = False
    # Refresh different matrices on different steps, which evens out the step time.
    stagger: bool = False
    # Rotate only each matrix's shorter side.
    one_sided: bool = True
    # A side longer than this is not rotated.
    max_side: int = 4096
    # Keep the second moment as a row and a column, as Adafactor does.
    factorized: bool = False
    # SOAP-Muon: orthogonalize the step.
    orthogonalize: bool = False


@dataclass
class ShampooConfig:
    # Peak learning rate, on Adam's scale.
    lr: float = 0.01
    # Decay of the first moment.
    beta1: float = 0.9
    # Decay of the second moment of the Adam step that sets the size.
    beta2: float = 0.95
    # Decay of the covariance factors; null means beta2.
    factor_beta: float | None = None
    # Added to the root of the second moment.
    eps: float = 1e-12
    # Each step shrinks the weights by lr times this.
    weight_decay: float = 0.0
    # Each factor is raised to minus this power.
    power: float = 0.5
    # Added to a factor's eigenvalues, as a fraction of the largest.
    damping: float = 1e-4
    # Steps between refreshes of the inverse roots.
    refresh_every: int = 10
    # Refresh at every step at first, and then four times in each doubling of the steps, until that is refresh_every.
    refresh_ramp: bool = False
    # Refresh different matrices on different steps, which evens out the step time.
    stagger: bool = False
    # A side longer than this is not preconditioned.
    max_side: int = 4096


@dataclass
class SoftmaxMuonConfig:
    # Peak learning rate: how far a step moves the logits, in root mean square under the predicted distribution.
    lr: float = 0.045
    # Decay of the gradient's running mean.
    momentum: float = 0.8
    # Look ahead, by mixing the newest gradient in once more.
    nesterov: bool = True
    # Each step shrinks the weights by lr times this.
    weight_decay: float = 0.0
    # Share of the uniform distribution in P, which bounds the step of rare tokens. 1 removes the curvature.
    mix: float = 0.5
    # The observed distribution is raised to this power before the mix. Below 1 it is flatter.
    power: float = 1.0
    # Decay of the observed distribution's running mean.
    probability_beta: float = 0.9
    # Added to K's eigenvalues, as a fraction of their mean.
    damping: float = 1e-4
    # Newton-Schulz iterations for K's inverse root.
    iterations: int = 6
    # Move only the rows that a sampled softmax touched. On a CPU, a step then costs in proportion to them.
    lazy: bool = False


@dataclass
class RoleScheduleConfig:
    # This role's own optim.schedule.warmup, unless null.
    warmup: float | None = None
    # Likewise its cooldown.
    cooldown: float | None = None
    # Likewise its floor.
    floor: float | None = None
    # Likewise its shape.
    shape: Literal["linear", "cosine"] | None = None


@dataclass
class RoleConfig:
    use: str
    # Keyword arguments for an optimizer that `use` names by import path, as in args.lr=0.01.
    args: dict[str, Any] = field(default_factory=dict)
    schedule: RoleScheduleConfig = field(default_factory=RoleScheduleConfig)

    def choices(self) -> list[str]:
        """The built-in optimizers that this role has settings for."""
        return [name for name in vars(self) if name not in ("use", "args", "schedule")]


@dataclass
class HiddenConfig(RoleConfig):
    # The optimizer of the attention and MLP matrices: muon, soap, soap_muon, shampoo, adamw, or package.Class.
    use: str = "muon"
    # Settings for use=muon.
    muon: MuonConfig = field(default_factory=MuonConfig)
    # Settings for use=soap.
    soap: SoapConfig = field(
        default_factory=lambda: SoapConfig(lr=0.03, beta2=0.9, refresh="cholesky", one_sided=False, orthogonalize=True)
    )
    # Settings for use=soap_muon.
    soap_muon: SoapMuonConfig = field(default_factory=SoapMuonConfig)
    # Settings for use=shampoo.
    shampoo: ShampooConfig = field(default_factory=ShampooConfig)
    # Settings for use=adamw.
    adamw: AdamWConfig = field(default_factory=lambda: AdamWConfig(lr=0.006, beta1=0.9))


@dataclass
class HeadConfig(RoleConfig):
    # The optimizer of the unembedding: softmax_muon, adamw, cautious_adam, muon, soap, or package.Class.
    use: str = "softmax_muon"
    # Settings for use=softmax_muon.
    softmax_muon: SoftmaxMuonConfig = field(default_factory=SoftmaxMuonConfig)
    # Settings for use=adamw.
    adamw: AdamWConfig = field(default_factory=lambda: AdamWConfig(lr=0.01, beta1=0.5, beta2=0.999))
    # Settings for use=cautious_adam.
    cautious_adam: CautiousAdamConfig = field(default_factory=lambda: CautiousAdamConfig(beta1=0.5))
    # Settings for use=muon.
    muon: MuonConfig = field(default_factory=lambda: MuonConfig(lr=0.045, momentum=0.8))
    # Settings for use=soap.
    soap: SoapConfig = field(default_factory=lambda: SoapConfig(lr=0.008, beta1=0.8, beta2=0.99))


@dataclass
class TableConfig(RoleConfig):
    # The optimizer of these tables: adamw, cautious_adam, row_adam (only the rows a batch read), or package.Class.
    use: str = "adamw"
    # Settings for use=adamw.
    adamw: AdamWConfig = field(default_factory=lambda: AdamWConfig(lr=0.3))
    # Settings for use=cautious_adam.
    cautious_adam: CautiousAdamConfig = field(default_factory=lambda: CautiousAdamConfig(lr=0.3))
    # Settings for use=row_adam.
    row_adam: RowAdamConfig = field(default_factory=RowAdamConfig)


@dataclass
class VectorConfig(RoleConfig):
    # The optimizer of gains, biases and scalars: adamw, cautious_adam or package.Class.
    use: str = "adamw"
    # Settings for use=adamw.
    adamw: AdamWConfig = field(default_factory=lambda: AdamWConfig(lr=0.015))
    # Settings for use=cautious_adam.
    cautious_adam: CautiousAdamConfig = field(default_factory=CautiousAdamConfig)


@dataclass
class ScheduleConfig:
    # Fraction of the run over which the learning rates rise to their peak.
    warmup: float = 0.01
    # Fraction of the run, at its end, over which they fall to the floor.
    cooldown: float = 0.7
    # Where the fall ends, as a fraction of the peak.
    floor: float = 0.1
    # Keep the floor where it is when train.batch_ramp or train.lr_ramp scales the rates.
    fixed_floor: bool = False
    # The curve of the fall.
    shape: Literal["linear", "cosine"] = "linear"
    # That curve, from 1 to 0, is raised to this power.
    power: float = 1.0
    # Where the fall would end, as a multiple of the run. Above 1 it stops short; below, it goes on at the floor.
    horizon: float = 1.0
    # Fraction of the run over which Muon's momentum rises to its setting; 0 keeps it constant.
    momentum_warmup: float = 0.0
    # Fraction of the run, at its end, over which it falls back.
    momentum_cooldown: float = 0.0
    # Where Muon's momentum starts.
    momentum_start: float = 0.85


@dataclass
class LookaheadConfig:
    # Before a step, the weights jump by this times optim.schedule's factor times their mean change a step; 0 is off.
    scale: float = 0.0
    # Decay of that mean.
    beta: float = 0.99
    # Fraction of the run at which the jumps begin.
    start: float = 0.1
    # Fraction of the run at which they stop.
    end: float = 0.7
    # Roles that never jump.
    skip: list[str] = field(default_factory=list)


@dataclass
class AverageConfig:
    # The share of the weights' running mean in what is validated, saved and exported; 0 is off.
    blend: float = 0.0
    # Fraction of the run at which the mean starts, from the weights.
    start: float = 0.9
    # Each step then moves it 1/n of the way to the weights, where n is this fraction of the run's steps.
    span: float = 0.05
    # Roles that are not averaged.
    skip: list[str] = field(default_factory=list)


@dataclass
class GroupConfig:
    match: str  # parameter names, where * stands for anything
    only: str | None = None  # an optimizer: the group leaves other optimizers' parameters alone, and may match none
    lr_scale: float | None = None
    weight_decay: float | None = None
    role: str | None = None
    beta1: float | None = None
    beta2: float | None = None
    gate: bool | None = None


@dataclass
class OptimConfig:
    # Attention and MLP matrices.
    hidden: HiddenConfig = field(default_factory=HiddenConfig)
    # The unembedding.
    head: HeadConfig = field(default_factory=HeadConfig)
    # Token, position and value tables.
    embedding: TableConfig = field(default_factory=TableConfig)
    # Hashed n-gram tables.
    ngram: TableConfig = field(default_factory=lambda: TableConfig(use="row_adam", row_adam=RowAdamConfig(lr=0.6)))
    # Every parameter of fewer than two dimensions.
    vector: VectorConfig = field(default_factory=VectorConfig)
    # How learning rates and momentum change over the run.
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    # Take each gradient further along the way that the weights have been going.
    lookahead: LookaheadConfig = field(default_factory=LookaheadConfig)
    # Weight averaging.
    average: AverageConfig = field(default_factory=AverageConfig)
    # Exceptions by name, such as [{match: "blocks.0.*", lr_scale: 0.5}]. Also: weight_decay, beta1, beta2, gate and
    # role. With `only: muon`, say, a group holds only under that optimizer, and need not match anything.
    groups: list[GroupConfig] = field(default_factory=list)
    # Scale the gradients down so that their joint norm is at most this; 0 turns it off.
    clip: float = 0.0

    def check(self) -> None:
        tree = asdict(self)
        for role in ROLES:
            section = getattr(self, role)
            if section.use not in section.choices() and not re.fullmatch(r"\w+(\.\w+)+", section.use):
                raise OptimError(
                    f"optim.{role}.use is {section.use}, but must be one of {' or '.join(section.choices())}, "
                    "or an import path such as torch.optim.SGD"
                )
            del tree[role]["args"]  # another optimizer's arguments have limits of its own
        uses = {name for role in ROLES for name in getattr(self, role).choices()}
        if unknown := [only for group in self.groups if (only := group.only) and only not in uses and "." not in only]:
            raise OptimError(f"optim.groups has only: {unknown[0]}, but the optimizers are {', '.join(sorted(uses))}")
        for part in ("lookahead", "average"):
            if unknown := [role for role in tree[part]["skip"] if role not in ROLES]:
                raise OptimError(f"optim.{part}.skip has {unknown[0]}, but the roles are {', '.join(ROLES)}")
        check_limits(tree | {"groups": dict(enumerate(tree["groups"]))}, "optim.")

    def schedule_of(self, role: str) -> ScheduleConfig:
        own = asdict(getattr(self, role).schedule)
        return replace(self.schedule, **{key: value for key, value in own.items() if value is not None})

    def arguments(self, role: str, name: str | None = None) -> dict[str, Any]:
        """The keyword arguments of the role's built-in optimizer: the one in use, or the one called `name`."""
        section = getattr(self, role)
        values = asdict(getattr(section, name or section.use))
        if {"beta1", "beta2"} <= values.keys():
            values["betas"] = (values.pop("beta1"), values.pop("beta2"))
        return values
