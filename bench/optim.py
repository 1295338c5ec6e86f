"""Time a step of each optimizer, beside torch.optim.Muon and the SOAPs of heavyball and pytorch-optimizer.

The hidden matrices are a transformer's: Q, K, V and O, and a 4x MLP. Each figure is the median over rounds of the
mean step of one whole refresh period, and the optimizers take turns within a round. The peers that are not
installed (the `bench` extra) are left out.
"""

__lazy_modules__ = ["torch", "gpt_speedrun.harness.device", "gpt_speedrun.optim"]

import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any

import torch

from gpt_speedrun.harness.device import describe, tune_process
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.optim import SOAP, Muon, RowAdam, Shampoo, SoftmaxMuon

PERIOD = 10  # steps between SOAP's refreshes
TABLE_ROWS, TOKENS = 2**19, 4096


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--width", type=int, default=128, help="the model's width (default: 128)")
    parser.add_argument("--layers", type=int, default=4, help="how many layers' matrices (default: 4)")
    parser.add_argument("--vocab-size", type=int, default=8192, help="rows of the head (default: 8192)")
    parser.add_argument("--rounds", type=int, default=5, help="refresh periods to time (default: 5)")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="time the rows whose name has one of these words")


def run(args: Namespace) -> None:
    for option in "width", "layers", "vocab_size", "rounds":
        if getattr(args, option) < 1:
            raise UsageError(f"--{option.replace('_', '-')} must be at least 1")
    tune_process()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    makers = _entries(args, device)
    chosen = [name for name in makers if not args.only or any(word.lower() in name.lower() for word in args.only)]
    if not chosen:
        raise UsageError(f"--only matches none of: {'; '.join(makers)}")

    steps = {name: makers[name]() for name in chosen}
    for name, step in steps.items():
        # A first refresh compiles and faults memory in, which only a small or compiled step would notice.
        for _ in range(PERIOD + 1 if args.width <= 256 or "compiled" in name else 2):
            step()
    rounds = [{name: _time_period(step, device) for name, step in steps.items()} for _ in range(args.rounds)]
    print(f"width {args.width}, {args.layers} layers, on {', '.join(map(str, describe(device).values()))}")
    for name in steps:
        print(f"{name:<44}{1000 * statistics.median(times[name] for times in rounds):10.2f} ms a step")


def _time_period(step: Callable[[], None], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(PERIOD):
        step()
    synchronize()
    return (time.perf_counter() - start) / PERIOD


def _entries(args: Namespace, device: torch.device) -> dict[str, Callable[[], Callable[[], None]]]:
    """For each row of the table, what builds its parameters and optimizer and returns one step."""
    d, bf16 = args.width, torch.bfloat16
    hidden = partial(_dense, [(d, d), (d, d), (d, d), (d, d), (4 * d, d), (d, 4 * d)] * args.layers, device)
    head, table = partial(_dense, [(args.vocab_size, d)], device), partial(_sparse, (TABLE_ROWS, d), device)
    paper: dict[str, Any] = {"lr": 3e-3, "betas": (0.95, 0.95), "eps": 1e-8, "weight_decay": 0.01}
    entries = {
        "Muon, bf16": partial(hidden, partial(Muon, weight_decay=0.1, dtype=bf16)),
        "torch.optim.Muon, bf16": partial(hidden, partial(torch.optim.Muon, lr=0.02, weight_decay=0.1)),
        "SOAP one-sided, bf16": partial(hidden, partial(SOAP, **paper, one_sided=True, dtype=bf16)),
        "SOAP exact, bf16": partial(hidden, partial(SOAP, **paper, dtype=bf16)),
        "SOAP exact, fp32": partial(hidden, partial(SOAP, **paper)),
    }
    paper["precondition_frequency"] = PERIOD
    if find_spec("pytorch_optimizer"):
        entries["pytorch-optimizer SOAP, fp32"] = partial(hidden, partial(_pytorch_optimizer, **paper))
    if find_spec("heavyball"):
        for label, mode in ("eager", None), ("compiled", "max-autotune-no-cudagraphs"):
            entries[f"heavyball SOAP, fp32, {label}"] = partial(_heavyball, hidden, mode, paper)
    return entries | {
        "Shampoo, bf16": partial(hidden, partial(Shampoo, dtype=bf16)),
        "hidden: AdamW": partial(hidden, partial(torch.optim.AdamW, fused=True)),
        "head: SoftmaxMuon, bf16": partial(head, partial(SoftmaxMuon, dtype=bf16)),
        "head: SoftmaxMuon, fp32": partial(head, SoftmaxMuon),
        "head: AdamW": partial(head, partial(torch.optim.AdamW, fused=True)),
        "table: RowAdam": partial(table, RowAdam),
        "table: torch.optim.SparseAdam": partial(table, torch.optim.SparseAdam),
    }


def _dense(shapes: list[tuple[int, int]], device: torch.device, make: Callable) -> Callable[[], None]:
    params = [torch.nn.Parameter(torch.randn(shape, device=device) * 0.02) for shape in shapes]
    grads = [[torch.randn_like(param) for param in params] for _ in range(5)]  # enough to fill a 4x side's rank
    optimizer, counts = make(params), torch.rand(shapes[0][0], device=device)

    def step() -> None:
        grads.append(grads.pop(0))
        for param, grad in zip(params, grads[0], strict=True):
            param.grad = grad
        if hasattr(optimizer, "observe"):
            optimizer.observe(counts)
        optimizer.step()

    return step


def _sparse(shape: tuple[int, int], device: torch.device, make: Callable) -> Callable[[], None]:
    table = torch.nn.Parameter(torch.zeros(shape, device=device))
    optimizer, values = make([table]), torch.randn(TOKENS, shape[1], device=device)
    ranks = (shape[0] ** torch.rand(100, 1, TOKENS, device=device)).long()  # Zipf's law, as in text
    grads = cycle(
        torch.sparse_coo_tensor(ids, values, shape, check_invariants=False) for ids in ranks * 40009 % shape[0]
    )

    def step() -> None:
        table.grad = next(grads)
        optimizer.step()

    return step


def _pytorch_optimizer(params: list, **settings: Any) -> Any:
    import pytorch_optimizer

    return pytorch_optimizer.SOAP(params, **settings)


def _heavyball(hidden: Callable, compile_mode: str | None, settings: dict[str, Any]) -> Callable[[], None]:
    import heavyball

    inner = hidden(partial(heavyball.SOAP, **settings, max_precond_dim=10_000, merge_dims=False))

    def step() -> None:
        heavyball.utils.compile_mode = compile_mode
        inner()

    return step
