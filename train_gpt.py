"""Train a GPT to a target validation loss. The whole run is here, top to bottom.

    python train_gpt.py [CONFIG] [key=value ...]            a CPU or one GPU
    torchrun --nproc_per_node 8 train_gpt.py fineweb        one node
    torchrun --nnodes 2 --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint HOST train_gpt.py fineweb

CONFIG is a YAML file, a recipe in configs/, or a run folder to resume.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from gpt_speedrun.configs.schema import MISTAKES, Config, load
from gpt_speedrun.configs.trained import first_weights
from gpt_speedrun.data import Corpus, open_corpus, would_read
from gpt_speedrun.data.cache import cache_folder
from gpt_speedrun.data.documents import Documents
from gpt_speedrun.harness import checkpoint, collector, device, memory, nodes, probe
from gpt_speedrun.harness.clock import Clock
from gpt_speedrun.harness.config_files import settings
from gpt_speedrun.harness.errors import UsageError, one_line_exit
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.harness.graphs import Graphs
from gpt_speedrun.harness.interrupts import Interrupts
from gpt_speedrun.harness.plan import Plan, Stage, micro_batches, split
from gpt_speedrun.harness.progress import say, warn
from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.harness.record import NoRecord, Record
from gpt_speedrun.harness.run_folder import CONFIG, RunFolder, new_folder_name
from gpt_speedrun.harness.source import Source
from gpt_speedrun.harness.summary import verdict
from gpt_speedrun.harness.trials import Trials, fingerprint
from gpt_speedrun.model.architectures import build_model
from gpt_speedrun.model.evaluate import predicted_counts
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.hints import set_unigram_bias
from gpt_speedrun.model.ngrams import Place, tables_at
from gpt_speedrun.model.sampler import Candidates, CandidateSampler
from gpt_speedrun.optim import Router
from gpt_speedrun.optim.collectives import Collectives

ROOT = Path(__file__).parent
COUNTED_TOKENS = 2**18  # training tokens whose frequencies set the head's first bias and the sampled softmax's chances
SAVE_SECONDS = 300  # between checkpoints, unless train.save_every is set


class Parts(NamedTuple):
    """What a step works with."""

    config: Config
    ranks: Ranks
    plan: Plan
    corpus: Corpus
    model: GPT
    router: Router
    micro_rows: int
    trials: Trials
    graphs: Graphs
    passes: Callable[..., Tensor]  # `passes` below, on this model
    plain: GPT  # the same weights in fp32, with no fast path
    source: Source
    documents: Documents | None = None  # under train.document_tokens, the training rows come from here


@contextmanager
def set_up(config: Config, ranks: Ranks) -> Iterator[Parts]:
    """Open the data, and build the model and its optimizers."""
    device.tune_process(config.train.deterministic)
    source = Source(ROOT)
    memory.refuse_oversize(config.model.least_parameters(config.data.vocab_size, ranks.size), config.train, ranks)
    plan = Plan(config.train, config.data.vocab_size, ranks.size)
    begun = nodes.common_summary(ranks, config.run.dir)
    corpus = open_corpus(config.data, config.train.seq_len, plan.tokens_read(), say, begun)
    documents = corpus.documents(plan.stage, config.seed, say) if any(config.train.document_tokens) else None
    with memory.out_of_memory_advice():
        dtype = device.choose_dtype(config.train, ranks.device)
        compiled = device.choose_compile(config.train, ranks.device, say)
        ranks.agree({"their code": source.fingerprint(), "train.precision": dtype, "train.compile": compiled})
        ranks.agree({"their training data": corpus.train_fingerprint, "their validation data": corpus.val_fingerprint})
        torch.manual_seed(config.seed)
        with ranks.device, tables_at(Place(ranks.rank, ranks.size, plan.most_tokens)):
            network = config.model.plain() if config.train.plain else config.model
            model = build_model(network, config.data.vocab_size, config.train.context, dtype)
        model.end_of_text, model.longest_document = corpus.end_of_text, max(config.train.document_tokens)
        plain = probe.plain_view(model)
        router = Router(model.roles(), config.optim, collectives=Collectives(ranks.group), dtype=dtype, diagnose=True)
        model.use_sparse_gradients(router.sparse)
        micro_rows = memory.micro_rows(config.train, ranks.device, model.weight_bytes(), model.bytes_per_token())

        trials, graphs = Trials(ranks, cache_folder() / "trials", fingerprint(ROOT)), Graphs()
        blocks = device.choose_blocks(config.train, ranks.device)
        tuned = ranks.device.type == "cuda" and not config.train.plain
        model.accelerate(compiled, config.train.windows, min(micro_rows, plan.most_rows), blocks, trials.choose)
        router.accelerate(compiled and tuned, graphs.capture, trials.choose if tuned else None)
        trials.engine |= {"compile": ("blocks" if blocks else "whole") if compiled else "off", "graphs": "off"}
        captured = graphs.capture(partial(passes, model), differentiates=model.parameters())
        engine = trials, graphs, captured
        yield Parts(config, ranks, plan, corpus, model, router, micro_rows, *engine, plain, source, documents)


def count_tokens(parts: Parts, step: int) -> dict[int, CandidateSampler]:
    """Count the first training rows, to start the head's bias at step 0 and make a sampler for each softmax size."""
    config, ranks, plan, corpus, model, *_ = parts
    rows = corpus.train_rows(0, -(-COUNTED_TOKENS // config.train.seq_len), config.seed)
    counts = np.bincount(rows.ravel(), minlength=model.vocab_size)
    if config.model.unigram_bias and step == 0 and not config.train.init_from:
        set_unigram_bias(model.head.weight, device.send(counts, ranks.device))
    sizes = {stage.candidates for stage in plan.stages} - {0}
    return {size: CandidateSampler(counts, size, config.seed, ranks.device) for size in sizes}


def passes(
    model: GPT, batches: list[Tensor], stage: Stage, candidates: Candidates | None, segments: int, ahead: Tensor | None
) -> Tensor:
    """Forward and backward through each micro-batch [rows, seq_len + 1]. Returns their share of the step's mean loss.

    A CUDA graph may replay this, so it must only work on tensors, and read none back from the device.
    """
    loss = torch.zeros((), device=batches[0].device)
    tokens = stage.rows * stage.seq_len  # the whole step's, so gradients simply add up over micro-batches and ranks
    for batch in batches:
        with record_function("forward"):
            share = model(batch[:, :-1], batch[:, 1:], stage.window, candidates, segments, ahead) / tokens
        with record_function("backward"):
            (share * stage.loss_scale).backward()
        loss += share.detach()
    return loss


def train_step(parts: Parts, samplers: dict[int, CandidateSampler], step: int) -> Tensor:
    """Take step number `step`, counted from 0. Returns this rank's share of its mean loss, still on the device."""
    config, ranks, plan, corpus, model, router, micro_rows, *_ = parts
    stage, mine = plan.stage(step), micro_batches(range(plan.stage(step).rows), ranks.rank, ranks.size, micro_rows)
    with record_function("data"):
        candidates = samplers[stage.candidates].draw(step, stage.seq_len) if stage.candidates else None
        ahead = device.send(np.array(plan.ahead(step), np.float32), ranks.device) if stage.ahead else None
        sizes = [len(rows) for rows in mine]
        if parts.documents:
            tokens = parts.documents.rows(step, range(mine[0].start, mine[-1].stop))  # [rows, seq_len + 1]
        else:
            tokens = corpus.train_rows(plan.rows(step)[mine[0].start], sum(sizes), config.seed)
        batches = list(device.send(tokens, ranks.device).split(sizes))
        segments = max(model.segments(rows) for rows in np.split(tokens[:, :-1], np.cumsum(sizes[:-1], dtype=int)))
    if ranks.size > 1:
        router.fetch(model.table_rows(torch.from_numpy(tokens[:, :-1])))
    with record_function("data"):
        if config.train.observe == "counts":  # softmax Muon's P: on average, a token is predicted as it occurs
            router.observe(device.send(np.bincount(tokens[:, 1:].ravel(), minlength=model.vocab_size), ranks.device))
        else:
            counts = [predicted_counts(model, batch[:, :-1], stage.window, segments) for batch in batches]
            router.observe(torch.stack(counts).sum(0))
    device.seed_dropout(ranks.device, config.seed, step, ranks.rank)
    loss = parts.passes(batches, stage, candidates, segments, ahead)
    model.finish_gradients(step, config.train.steps)
    router.step(step, config.train.steps, stage.lr_scale)
    return loss.clone()  # a graph writes over its last result


def validate(parts: Parts, step: int) -> float:
    """The exact mean cross-entropy of the validation targets, over the whole vocabulary."""
    _, ranks, plan, corpus, model, router, micro_rows, *_ = parts
    stage, (inputs, targets) = plan.stage(step), corpus.val_rows(plan.config.val_row)
    # Passes have a shape that training compiles too. The last is filled up with targets that are not scored.
    size = len(micro_batches(range(stage.rows), ranks.rank, ranks.size, micro_rows)[0])
    size = max(1, size * stage.seq_len // inputs.shape[1])
    share = split(range(len(inputs)), ranks.size)[ranks.rank]
    total = torch.zeros((), dtype=torch.float64, device=ranks.device)
    with router.whole_weights():
        for i in range(*ranks.max(-(-len(share) // size))):  # all ranks take part in each fetch
            rows = share[i * size : (i + 1) * size]
            filler = ((0, size - len(rows)), (0, 0))
            x, y = np.pad(inputs[rows], filler), np.pad(targets[rows], filler, constant_values=-1)
            router.fetch_exact(model.table_rows(torch.from_numpy(x)))
            ids, scored = device.send(x, ranks.device), device.send(y, ranks.device)
            total += model.score(ids, scored, stage.window, model.segments(x))
    return ranks.sum(total).item() / corpus.val_tokens


def warm_up(parts: Parts) -> None:
    """Take steps of every shape that the run has, so that nothing compiles on the clock. Then undo them."""
    config, ranks, plan, _, model, router, micro_rows, trials, graphs, *_ = parts

    def rehearse() -> list[Tensor]:
        later = [stage.start for stage in plan.stages[1:] for _ in range(router.period)]
        samplers, steps = count_tokens(parts, 0), [0] * router.warmup_steps + later
        try:
            losses = torch.stack([train_step(parts, samplers, step) for step in steps])
            norms = torch.stack([p.detach().norm() for p in model.parameters() if p.ndim > 1])
        finally:  # a trial goes on after an error
            model.initialise(config.seed)
            router.reset()
            if parts.documents:
                parts.documents.forget()
        return [*ranks.sum(losses), *ranks.sum(norms)]

    rehearse()
    if trials.engine["compile"] != "off" and any(ranks.max(device.compiler_failed())):
        trials.engine["compile"] = "partly"
    if device.choose_graphs(config.train, ranks.device):
        work = [(s.rows, s.seq_len, s.window, s.candidates, s.ahead) for s in plan.stages], micro_rows
        shapes = config.model, router.routes, work, model.dtype, parts.source.fingerprint()
        graphs.try_out(rehearse, trials, shapes=shapes)


def save(parts: Parts, record: NoRecord, path: Path, done: int, seconds: float) -> None:
    record.note(parts.router.notices())
    record.summarise()  # the logs reach the disk first, so that they are never behind a checkpoint
    config, ranks, _, _, model, router, *_ = parts
    with router.whole_weights():
        state = checkpoint.Checkpoint(done, seconds, model.own_weights(), router.state_dict())
        router.fetch_exact(model.table_rows(probe.tokens(model)))
        state.probe = ranks.on_first(lambda: probe.outputs(parts.plain)) or {}
        checkpoint.save(path, state, config.train.keep_checkpoints, ranks, model.shares())


def timed_loop(parts: Parts, record: NoRecord, path: Path, done: int, seconds: float) -> tuple[str, int]:
    """Train on from `done` steps and `seconds` on the clock. Returns how the run ended, and its exit status."""
    config, ranks, plan, diagnostics = parts.config.train, parts.ranks, parts.plan, parts.router.diagnostics
    log_every = config.log_every or (1 if ranks.device.type == "cpu" else 10)
    hopeless = 2 * math.log(parts.model.vocab_size)  # twice a blind guess: a softcap keeps even a wrecked loss finite

    with Interrupts() as interrupts, collector.short_collections():
        clock, last_save = Clock(ranks.synchronize, seconds), time.monotonic()
        samplers, losses = count_tokens(parts, done), []
        for step in range(done, config.steps):
            diagnostics.pause = clock.paused if plan.validates(step + 1) else None
            losses.append(train_step(parts, samplers, step))
            done = step + 1

            late = config.save_every is None and time.monotonic() - last_save > SAVE_SECONDS
            stop, overdue = ranks.max(interrupts.received, late)  # so that all ranks act on the same step
            saving = bool(stop or overdue) or plan.due(done, config.save_every or 0)
            if not (saving or plan.validates(done) or plan.due(done, log_every)):
                continue  # without having waited for the device

            recent, losses = ranks.sum(torch.stack(losses)).tolist(), []
            row = {"step": done, "train_seconds": clock.read(), "tokens": plan.tokens(done), "train_loss": recent[-1]}
            row |= diagnostics.read()
            if plan.validates(done):
                with clock.paused():
                    row["val_loss"] = validate(parts, step)
            broken = [at for at, loss in enumerate(recent, done - len(recent) + 1) if not math.isfinite(loss)]
            wrecked = broken or not row.get("val_loss", 0) < hopeless
            if wrecked or (saving and any(ranks.max(not parts.model.is_finite()))):
                at = min(broken, default=done)
                record.log({"step": at, "train_seconds": clock.read(), "tokens": plan.tokens(at), "train_loss": None})
                record.add(blew_up=diagnostics.culprit(at - 1 if broken else at))
                return "diverged", 1
            record.log(row)

            if saving:
                with clock.paused():
                    save(parts, record, path, done, row["train_seconds"])
                last_save = time.monotonic()
            if stop and done < config.steps:
                return "interrupted", 128 + stop
    record.add(blew_up=diagnostics.culprit())  # norms can keep the loss finite on wrecked weights
    return "finished", 0


def claim(path: Path, config: Config, about: dict[str, Any]) -> RunFolder:
    """Take the run folder, which must be new or hold this very run."""
    if not (path / CONFIG).exists() and would_read(config.data, path):
        raise UsageError(f"the run folder {path} would become part of the text; set run.dir to a folder outside it")
    folder = RunFolder(path)
    if (path / CONFIG).exists():
        folder.refuse_other_run(settings(load([str(path)])), settings(config))
    folder.refuse_other_data(about)
    return folder


def facts(parts: Parts) -> dict[str, Any]:
    """What a reader of the summary needs in order to compare this run with another."""
    _, ranks, plan, corpus, model, router, *_ = parts
    return {
        "world_size": ranks.size,
        "routes": router.routes,
        "parameters": model.parameter_count(),
        "precision": str(model.dtype).removeprefix("torch."),
        "flops_per_token": plan.mean(lambda stage: model.flops_per_token(stage.window, stage.candidates)),
        **corpus.facts(),
        "hardware": device.describe(ranks.device),
        "versions": device.versions(),
    }


def train(config: Config, ranks: Ranks) -> int:
    """Carry out the run that `config` describes, or what is left of it. Returns the process's exit status."""
    with set_up(config, ranks) as parts:
        model, router, about = parts.model, parts.router, facts(parts)
        path = ranks.share(user_path(config.run.dir or new_folder_name()))
        folder = ranks.on_first(lambda: claim(path, config, about))
        previous = ranks.share(folder.previous if folder else None)
        if previous and previous["status"] != "interrupted":
            say(f"This run has already ended, and is left as it is.\n{verdict(previous, path)}")
            return int(previous["status"] == "diverged")
        saved = checkpoint.resume(path, ranks, parts.plain, router, warn)
        done, seconds = (saved.step, saved.train_seconds) if saved else (0, 0.0)
        first = {} if saved else first_weights(config, parts.plain, ranks)

        record = Record(folder, config, parts.source, about, done) if folder else NoRecord()
        ranks.on_first(lambda: parts.corpus.keep_tokenizer(path))
        machine = f"{ranks.size} × {about['hardware']['device']}, {about['precision']}"
        record.note([f"{machine}, into {path}", router.table()])

        started = time.perf_counter()
        if config.train.warm_up:
            warm_up(parts)
        warm_up_seconds = round(time.perf_counter() - started, 2)
        record.note(parts.trials.notices)
        record.ran_with(parts.trials.engine)

        if saved:
            model.load_weights(saved.model)
            router.load_state_dict(saved.optim)
            record.note([f"resuming from step {done}"])
            del saved
        else:
            if first:
                model.load_weights(first)
                del first
            record.log({"step": 0, "train_seconds": 0.0, "tokens": 0, "val_loss": validate(parts, 0)})

        status, exit_status = timed_loop(parts, record, path, done, seconds)
        record.add(diagnostics_seconds=round(router.diagnostics.seconds, 3))
        record.finish(status, warm_up_seconds=warm_up_seconds, peak_memory_bytes=memory.peak_bytes(ranks.device))
    return exit_status


def main(arguments: Sequence[str]) -> int:
    with Ranks.from_environment().connected() as ranks:
        return train(nodes.common_config(ranks, load, arguments), ranks)


if __name__ == "__main__":
    collector.skip_last_collection()
    with one_line_exit(*MISTAKES):
        if {"-h", "--help"} & set(sys.argv):
            print(__doc__)
        else:
            sys.exit(main(sys.argv[1:]))
