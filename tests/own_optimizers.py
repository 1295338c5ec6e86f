"""Optimizers as users write them, outside the tree."""

import torch

from gpt_speedrun.optim import Muon, SoftmaxMuon, base


class MyMuon(Muon):
    pass


class MyHead(SoftmaxMuon):
    def __init__(self, params, **settings):
        super().__init__(params, **settings)


class Decaying(base.Optimizer):
    """Its state has a float that starts as a whole number, and an entry that it never declared."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def initial_state(self, param, group):
        return {"scale": 1}

    def update(self, group, params):
        for param in params:
            state = self.state_of(param, group)
            state["scale"] *= 0.9
            state["sum"] = state.get("sum", 0) + param.grad
            param.sub_(state["sum"].sign(), alpha=group["lr"] * state["scale"])


class Careless(torch.optim.Optimizer):
    """It assigns to `data`, expects every gradient, and counts in its group, in an attribute and in a list."""

    def __init__(self, params, lr=0.01, betas=(0.5, 0.25)):
        super().__init__(params, {"lr": lr, "betas": betas})
        self.calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["decay"] = group.get("decay", 1.0) * 0.97
            for p in group["params"]:
                assert p.ndim == 2 and p.requires_grad
                past = self.state[p].setdefault("past", [p.grad.T.clone().T, None])
                past[0].lerp_(p.grad, group["betas"][0])
                p.data = p.data - group["lr"] * group["decay"] * (1 + 1 / self.calls) * past[0].sign()


class ScheduleFree(torch.optim.SGD):
    def eval(self): ...


class JointlyNormalized(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        super().step()


class Secretive(torch.optim.SGD):
    def step(self):
        for index, p in enumerate(self.param_groups[0]["params"]):
            p.grad = vars(self).setdefault("_sums", {}).setdefault(index, torch.zeros_like(p)).add_(p.grad)
        super().step()
