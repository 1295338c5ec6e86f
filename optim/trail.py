"""What is made from the trail of the weights, whatever optimizer moves them: a look-ahead, and an average.

Both are as in entry 46 of modded-nanogpt's optimizer track. With either, the weights that train are not the ones to
score. Only a piece's owner follows it, so a step sends nothing more.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .config import OptimConfig
from .exchange import copy_all
from .schedule import lr_factor
from .sharding import Shard

LOOKAHEAD = "lookahead_origin", "lookahead_velocity"
AVERAGE = "average"
TRAINING = "training_weights"


class Trail:
    """One role's. `live` names the buffers that are in use at this point of the run: only those are saved."""

    def __init__(self, config: OptimConfig, role: str, shards: Sequence[Shard]) -> None:
        self.config, self.shards = config, shards
        self.owned = [shard for shard in shards if shard.owned]
        self.weights = [shard.local for shard in self.owned]
        kinds = [*LOOKAHEAD] * (config.lookahead.scale > 0 and role not in config.lookahead.skip)
        kinds += [AVERAGE] * (config.average.blend > 0 and role not in config.average.skip)
        self.buffers = {kind: [torch.zeros_like(weight) for weight in self.weights] for kind in kinds}
        self.live: set[str] = set()
        self._aside: dict[str, Tensor] = {}  # the weights that train, while the ones to score are in their place

    def before_step(self, step: int) -> None:
        if step == 0 and LOOKAHEAD[0] in self.buffers:
            self.live.update(LOOKAHEAD)
            copy_all(self.buffers[LOOKAHEAD[0]], self.weights)
            for velocity in self.buffers[LOOKAHEAD[1]]:
                velocity.zero_()

    def after_step(self, step: int, steps: int) -> None:
        progress = (step + 1) / steps
        if AVERAGE in self.buffers and progress >= self.config.average.start:
            self._average(1 / max(1.0, self.config.average.span * steps))
        if progress >= self.config.lookahead.end:
            self.live.difference_update(LOOKAHEAD)
        if LOOKAHEAD[0] in self.live and self.weights:
            scale = self.config.lookahead.scale * lr_factor(self.config.schedule, step, steps)
            self._look_ahead(scale if progress >= self.config.lookahead.start else 0.0)

    def _average(self, rate: float) -> None:
        """E ← E + rate (θ − E), from E = θ."""
        if AVERAGE not in self.live:
            self.live.add(AVERAGE)
            copy_all(self.buffers[AVERAGE], self.weights)
        elif self.weights:
            torch._foreach_lerp_(self.buffers[AVERAGE], self.weights, rate)

    def _look_ahead(self, scale: float) -> None:
        """b ← βb + (1 − β)(θ − origin), origin ← θ, θ ← θ + scale·b. The next step starts from there."""
        origins, velocities = (self.buffers[kind] for kind in LOOKAHEAD)
        beta = self.config.lookahead.beta
        torch._foreach_sub_(origins, self.weights)
        torch._foreach_mul_(velocities, beta)
        torch._foreach_add_(velocities, origins, alpha=beta - 1)
        copy_all(origins, self.weights)
        if scale:
            torch._foreach_add_(self.weights, velocities, alpha=scale)

    @contextmanager
    def readout(self) -> Iterator[None]:
        """Inside this, each owner has the weights to score: those before the jump, blended with the average."""
        self._aside = {shard.name: shard.param.detach().clone() for shard in self.shards if self.live}
        if LOOKAHEAD[0] in self.live:
            copy_all(self.weights, self.buffers[LOOKAHEAD[0]])
        if AVERAGE in self.live and self.weights:
            torch._foreach_lerp_(self.weights, self.buffers[AVERAGE], self.config.average.blend)
        try:
            yield
        finally:
            copy_all([shard.param.detach() for shard in self.shards if self.live], list(self._aside.values()))
            self._aside = {}

    def own_state(self, rank: int) -> dict[str, dict[str, Tensor]]:
        """A copy of the live buffers of each piece that this rank owns, and of its weights as they train."""
        saved = {}
        for index, shard in enumerate(self.owned if self.live else ()):
            entries = {kind: self.buffers[kind][index] for kind in sorted(self.live)}
            entries[TRAINING] = shard.pieces(self._aside.get(shard.name, shard.param.detach()))[rank]
            saved[shard.name] = {key: tensor.to("cpu", copy=True) for key, tensor in entries.items()}
        return saved

    def load_state(self, flat: Mapping[str, Tensor], rank: int) -> None:
        """Also puts the weights that train in place of a checkpoint's, which are the ones to score."""
        self.live = {kind for kind in self.buffers if f"{self.shards[0].name}/{kind}" in flat}
        for shard in self.shards if self.live else ():
            shard.param.detach().copy_(flat[f"{shard.name}/{TRAINING}"])
        for kind in self.live:
            for shard, buffer in zip(self.owned, self.buffers[kind], strict=True):
                buffer.copy_(shard.pieces(flat[f"{shard.name}/{kind}"])[rank])
