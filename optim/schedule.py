"""Learning rate and momentum as functions of the step. Steps count from 0, and every span is a fraction of the run."""

import math

from .config import ScheduleConfig


def lr_factor(schedule: ScheduleConfig, step: int, steps: int, scale: float = 1.0) -> float:
    """The share of the peak learning rate used at this step, whose batch asks for `scale` times as much."""
    rise = min(1.0, (step + 1) / (schedule.warmup * steps)) if schedule.warmup else 1.0
    left = min(1.0, max(0.0, schedule.horizon - step / steps) / schedule.cooldown) if schedule.cooldown else 1.0
    if schedule.shape == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    floor = schedule.floor / scale if schedule.fixed_floor else schedule.floor
    fall = floor + (1 - floor) * left**schedule.power
    return (min(rise, fall) if rise < 1 else fall) * scale


def momentum_at(schedule: ScheduleConfig, final: float, step: int, steps: int) -> float:
    """Muon's momentum at this step, on its way up to `final` or back down."""
    start = min(schedule.momentum_start, final)
    if step < schedule.momentum_warmup * steps:
        return start + (final - start) * step / (schedule.momentum_warmup * steps)
    if 0 < steps - step < schedule.momentum_cooldown * steps:
        return start + (final - start) * (steps - step) / (schedule.momentum_cooldown * steps)
    return final
