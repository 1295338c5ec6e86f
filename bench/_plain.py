"""The plain PyTorch way of doing each command's job, for `bench breadth` to time: python -m ... JOB CASE.

The model has the shape of ours with its tables, shortcut and softcap off. It uses stock layers, autocast,
DDP, torch.optim.Muon and fused AdamW, and checks nothing.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gpt_speedrun.harness.collector import rare_full_collections


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(t: Tensor) -> Tensor:
            a, b = norm(t).chunk(2, -1)
            return torch.cat([a * cos + b * sin, b * cos - a * sin], -1).to(t.dtype)

        q, k, v = self.qkv(norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(self.up(norm(x)).relu().square())


class Model(nn.Module):
    def __init__(self, case: SimpleNamespace) -> None:
        super().__init__()
        self.token, self.head = nn.Embedding(case.ids, case.width), nn.Linear(case.width, case.ids, bias=False)
        self.blocks = nn.ModuleList(Block(case.width) for _ in range(case.layers))
        self.angles = torch.arange(case.context)[:, None] * 1024 ** -torch.linspace(0, 1, 32)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        x, angles = norm(self.token(ids)), self.angles[: ids.size(1)]
        for block in self.blocks:
            x = block(x, angles.cos(), angles.sin())
        if targets is None:
            return self.head(norm(x[:, -1]))
        return F.cross_entropy(self.head(norm(x)).flatten(0, 1).float(), targets.flatten())


def shard(case: SimpleNamespace, split: str) -> np.ndarray:
    return np.memmap(min(Path(case.folder, "shards").glob(f"*_{split}_*.bin")), np.uint16, "r", offset=1024)


def batch(case: SimpleNamespace, tokens: np.ndarray, starts: np.ndarray) -> tuple[Tensor, Tensor]:
    rows = torch.from_numpy(np.stack([tokens[at : at + case.context + 1] for at in starts]).astype(np.int64))
    return rows[:, :-1], rows[:, 1:]


@torch.no_grad()
def score(model: nn.Module, case: SimpleNamespace, rank: int = 0, ranks: int = 1) -> float:
    tokens, starts = shard(case, "val"), np.arange(0, case.val_tokens, case.context)[rank::ranks]
    batches = np.array_split(starts, max(1, case.val_tokens // case.batch_tokens))
    return sum(model(*batch(case, tokens, part)).item() for part in batches) / len(batches)


def train(case: SimpleNamespace) -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    bare, tokens, rows = Model(case), shard(case, "train"), case.batch_tokens // case.context // ranks
    optimizers = [
        torch.optim.Muon(bare.blocks.parameters(), 0.02),
        torch.optim.AdamW([bare.token.weight, bare.head.weight], 0.01, fused=True),
    ]
    if case.compile:
        bare.compile()
    if ranks > 1:
        dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(bare) if ranks > 1 else bare
    autocast = torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())
    with autocast:
        score(bare, case, rank, ranks)
    for step in range(2 + case.steps):
        starts = np.random.default_rng([step, rank]).integers(len(tokens) - case.context, size=rows)
        with autocast:
            loss = model(*batch(case, tokens, starts))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if step < 2:  # a warm-up like ours, for compiling and the first allocations
            start = time.perf_counter()
    seconds = time.perf_counter() - start
    with autocast:
        result = {"train_seconds": seconds, "val_loss": score(bare, case, rank, ranks)}
    if rank == 0:
        state = {"model": bare.state_dict(), "optim": [each.state_dict() for each in optimizers]}
        torch.save(state, Path(case.folder, "plain.pt"))
        Path(case.folder, f"{case.way}.json").write_text(json.dumps(result))
    if ranks > 1:
        dist.destroy_process_group()


def profile(case: SimpleNamespace) -> None:
    with torch.profiler.profile() as trace:
        train(case)
    trace.export_chrome_trace(f"{case.folder}/plain.trace.json")
    print(trace.key_averages().table())


def trained(case: SimpleNamespace) -> Model:
    model = Model(case)
    model.load_state_dict(torch.load(Path(case.folder, "plain.pt"))["model"])
    return model


@torch.no_grad()
def sample(case: SimpleNamespace) -> None:
    from gpt_speedrun.data import Tokenizer

    model, tokenizer = trained(case), Tokenizer(case.ids)
    ids = [tokenizer.end_of_text, *tokenizer.encode(case.prompt)]
    for _ in range(case.tokens):
        ids.append(int(model(torch.tensor([ids[-case.context :]])).softmax(-1).multinomial(1)))
    print(tokenizer.decode_bytes(ids))


def evaluate(case: SimpleNamespace) -> None:
    print(score(trained(case), case))


def export(case: SimpleNamespace) -> None:
    torch.save(torch.load(Path(case.folder, "plain.pt"))["model"], Path(case.folder, "weights.pt"))


if __name__ == "__main__":
    told = SimpleNamespace(**json.loads(sys.argv[2]))
    if told.way == "tuned":
        rare_full_collections()
    globals()[sys.argv[1]](told)
