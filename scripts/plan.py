"""Count what a run will take on GPUs: tokens, FLOPs, memory and traffic. Needs no device and no data.

speedrun plan fineweb --ranks 8
speedrun plan fineweb --ranks 8 --json model.pointer=0
"""

__lazy_modules__ = [
    "torch",
    "gpt_speedrun.harness.memory",
    "gpt_speedrun.model.architectures",
    "gpt_speedrun.model.ngrams",
    "gpt_speedrun.optim.collectives",
    "gpt_speedrun.optim.router",
]

import json
from argparse import ArgumentParser, Namespace

import torch

from gpt_speedrun.configs.schema import Config, load
from gpt_speedrun.harness.memory import GPU_RESERVE, micro_rows
from gpt_speedrun.harness.plan import Plan, micro_batches
from gpt_speedrun.model.architectures import build_model
from gpt_speedrun.model.ngrams import Place, tables_at
from gpt_speedrun.optim.collectives import CountedCollectives
from gpt_speedrun.optim.router import Router
from gpt_speedrun.scripts._racing import at_least

LINES = {  # each figure's unit, and how it is shown
    "ranks": (1, "{:,.0f}"),
    "parameters": (1, "{:,.0f}"),
    "tokens": (1, "{:,.0f}"),
    "flops": (1, "{:.3g} in the model's matrix products"),
    "bytes_per_rank": (1e9, "{:,.2f} GB, by estimate, on an 80 GB card"),
    "collectives": (1, "{:,.0f} in the largest step"),
    "bytes_exchanged": (1e6, "{:,.1f} MB of buffers on each rank, in that step"),
}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="*", metavar="CONFIG", help="a YAML file or a recipe; then key=value settings")
    parser.add_argument("--ranks", type=at_least(1), default=1, metavar="N", help="GPUs in all (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def count(config: Config, ranks: int) -> dict[str, int]:
    """The real model and router take the largest step's exchange, on tensors that have a shape and no values."""
    plan, train = Plan(config.train, config.data.vocab_size, ranks), config.train
    dtype, collectives = torch.float32 if train.precision == "fp32" else torch.bfloat16, CountedCollectives(ranks)
    most_tokens = plan.most_rows * train.longest_row
    with torch.device("meta") as meta, tables_at(Place(0, ranks, plan.most_tokens)):  # rank 0 has the largest share
        model = build_model(config.model, config.data.vocab_size, train.context, dtype)
    router = Router(model.roles(), config.optim, collectives=collectives, dtype=dtype)
    weight_bytes = model.weight_bytes()
    most = micro_rows(train, meta, weight_bytes, model.bytes_per_token())
    sizes = [len(rows) for rows in micro_batches(range(max(s.rows for s in plan.stages)), ranks - 1, ranks, most)]

    # The rows that a sparse table sends depend on the text. At most, each token reads a different one.
    rows, gradient_bytes = {}, 0
    for name, p in model.named_parameters():
        if name in router.sparse:
            size = p.share.cuts[-1] if hasattr(p, "share") else len(p)
            rows[name] = torch.arange(min(size, most_tokens)) * size // min(size, most_tokens)
        gradient_bytes += most_tokens * p[0].nbytes if name in rows else p.nbytes
    router.fetch(rows)
    router.observe(torch.empty(model.vocab_size, device=meta))
    router.step(0, train.steps)

    activation_bytes = max(sizes) * train.longest_row * model.bytes_per_token()
    tokens = plan.tokens(train.steps)
    return {
        "ranks": ranks,
        "parameters": model.parameter_count(),
        "tokens": tokens,
        "flops": round(tokens * plan.mean(lambda stage: model.flops_per_token(stage.window, stage.candidates))),
        "bytes_per_rank": sum(weight_bytes) + gradient_bytes + router.bytes_held() + activation_bytes + GPU_RESERVE,
        "collectives": len(collectives.sizes),
        "bytes_exchanged": sum(collectives.sizes),
    }


def run(args: Namespace) -> None:
    figures = count(load(args.config, fit=False), args.ranks)
    lines = [f"{name:<17}{text.format(figures[name] / unit)}" for name, (unit, text) in LINES.items()]
    print(json.dumps(figures) if args.json else "\n".join(lines))
