"""The look-ahead, weight averaging and settings by name, through the router."""

import pytest
import torch
from test_optim_router import configured

from gpt_speedrun.optim import Router
from gpt_speedrun.optim.config import GroupConfig, OptimError

STEPS = 20
SGD = {"hidden.use": "torch.optim.SGD", "hidden.args": {"lr": 0.1}}
SGD |= {"schedule.warmup": 0.0, "schedule.cooldown": 1.0, "schedule.floor": 0.0, "hidden.schedule.cooldown": 0.0}
LOOKAHEAD = {"lookahead.scale": 0.7, "lookahead.beta": 0.8, "lookahead.start": 0.2, "lookahead.end": 0.75}
AVERAGE = {"average.blend": 0.6, "average.start": 0.5, "average.span": 0.2}
SKIPPED = {"lookahead.skip": ["hidden"], "average.skip": ["hidden"]}


@pytest.mark.parametrize("changes", [LOOKAHEAD, AVERAGE, LOOKAHEAD | AVERAGE, LOOKAHEAD | AVERAGE | SKIPPED])
def test_gradients_are_taken_ahead_and_the_blend_is_scored(changes):
    jumps, averages = (key in changes and "average.skip" not in changes for key in ("lookahead.scale", "average.blend"))
    w = torch.arange(6.0).double().view(2, 3).requires_grad_()
    router = Router({"w": (w, "hidden")}, configured(SGD | changes))
    theta, velocity, mean = w.detach().clone(), 0, None
    for t in range(STEPS):
        ahead = theta + 0.7 * (1 - (t - 1) / STEPS) * velocity if jumps and 4 <= t < 15 else theta
        torch.testing.assert_close(w.detach(), ahead)
        new = ahead - 0.1 * (ahead + t).sin()
        theta, velocity = new, 0.8 * velocity + 0.2 * (new - theta)
        if averages and t + 1 >= 10:
            mean = theta if mean is None else mean + (theta - mean) / 4

        w.grad = (w.detach() + t).sin()
        router.step(t, STEPS)
        with router.whole_weights():
            torch.testing.assert_close(w.detach(), theta if mean is None else 0.4 * theta + 0.6 * mean)


def test_a_group_sets_beta2_and_is_refused_a_setting_that_its_optimizer_lacks():
    roles = {name: (torch.zeros(1, requires_grad=True), "vector") for name in ("gain", "bias")}
    changes = {"vector.adamw.bias_correction": False, "groups": [GroupConfig("bias", beta2=0.99)]}
    router = Router(roles, configured(changes))
    for param, _ in roles.values():
        param.grad = torch.ones(1)
    router.step(0, 1)
    assert [param.item() for param, _ in roles.values()] == pytest.approx([-0.003 / 0.05**0.5, -0.003 / 0.01**0.5])
    with pytest.raises(OptimError, match=r"adamw has no gate for optim\.groups to set"):
        Router(roles, configured({"groups": [GroupConfig("bias", gate=True)]}))


def test_an_unknown_role_cannot_be_skipped():
    with pytest.raises(OptimError, match=r"optim\.average\.skip has embeding, but the roles are hidden, "):
        configured({"average.skip": ["embeding"]}).check()
