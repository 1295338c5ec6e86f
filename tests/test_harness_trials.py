"""Trials of fast paths, with made-up times in place of a clock."""

import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from forking import CONTEXT
from running import ROOT, run

from gpt_speedrun.harness import trials as module
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.harness.trials import Trials, fingerprint

CPU = torch.device("cpu")
ALONE = Ranks(0, 1, CPU)


class Path:
    """A run that takes `ms`, and gives `value` or raises it."""

    def __init__(self, ms, value=10.0):
        self.ms, self.value, self.calls = ms, value, 0

    def __call__(self):
        self.calls += 1
        if isinstance(self.value, Exception):
            raise self.value
        return [torch.ones(2), torch.tensor([1.0, self.value])]


def stated_time(path, device):
    return path.ms * 10**6


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(module, "nanoseconds", stated_time)


def choose(folder, runs, ranks=ALONE, code="a", shapes=(2, torch.float32), **options):
    trials = Trials(ranks, folder, code)
    chosen = trials.choose("mlp", runs, shapes=shapes, tolerance=0.01, **options)
    assert trials.engine == {"mlp": chosen}
    return chosen, trials.notices


def test_the_fastest_path_that_agrees_wins(tmp_path):
    runs = {"plain": Path(5), "wrong": Path(1, 10.2), "nan": Path(1, torch.nan), "slow": Path(9)}
    runs |= {"broken": Path(1, RuntimeError("no room\ndetail")), "good": Path(4), "best": Path(3, 10.05)}
    assert choose(tmp_path, runs) == (
        "best",
        [
            "mlp: wrong is not used: it disagrees with plain",
            "mlp: nan is not used: it disagrees with plain",
            "mlp: broken is not used: RuntimeError: no room",
            "mlp: slow is not used: it takes 9 ms, and best 3 ms",
            "mlp: good is not used: it takes 4 ms, and best 3 ms",
        ],
    )


def test_a_slower_path_wins_only_an_untimed_trial(tmp_path):
    runs = {"plain": Path(5), "wrong": Path(1, 0.0), "slow": Path(9), "slower": Path(10)}
    assert choose(tmp_path, runs)[0] == "plain"
    assert choose(tmp_path, runs, timed=False)[0] == "slow"


def test_the_plain_path_alone_is_not_run(tmp_path):
    assert choose(tmp_path, {"plain": (plain := Path(1))}) == ("plain", [])
    assert not plain.calls and not list(tmp_path.iterdir())


def test_a_forced_path_that_fails_is_a_mistake_until_it_is_mended(tmp_path):
    options = {"timed": False, "forced_by": "model.kernels=triton"}
    with pytest.raises(UsageError, match=r"\(OSError: no gcc\); model.kernels=auto would work"):
        choose(tmp_path, {"plain": Path(1), "fast": Path(1, OSError("no gcc"))}, **options)
    assert choose(tmp_path, {"plain": Path(1), "fast": Path(2)}, **options)[0] == "fast"


def test_a_verdict_holds_until_what_it_rests_on_changes(tmp_path, monkeypatch):
    first = choose(tmp_path, {"plain": Path(2), "fast": Path(1), "slow": Path(3)})
    runs = {"plain": Path(2), "fast": Path(4), "slow": Path(3)}
    assert choose(tmp_path, runs) == first and first[0] == "fast"
    assert not any(path.calls for path in runs.values())
    assert choose(tmp_path, runs, code="b")[0] == choose(tmp_path, runs, shapes=(2, torch.bfloat16))[0] == "plain"
    for fact in ("describe", "versions"):
        with monkeypatch.context() as patch:
            patch.setattr(module, fact, lambda *_: "another")
            assert choose(tmp_path, runs)[0] == "plain"


def test_running_out_of_memory_is_not_remembered(tmp_path):
    assert choose(tmp_path, {"plain": Path(2), "fast": Path(1, torch.OutOfMemoryError())})[0] == "plain"
    assert choose(tmp_path, {"plain": Path(2), "fast": Path(1)})[0] == "fast"


@pytest.mark.parametrize("text", [b"", b"\xff", b"[]", b'{"chosen": "gone", "dropped": {}}', b'{"chosen": "plain"}'])
def test_a_damaged_verdict_is_a_miss(text, tmp_path):
    choose(tmp_path, {"plain": Path(1), "fast": Path(2)})
    (file,) = tmp_path.iterdir()
    file.write_bytes(text)
    assert choose(tmp_path, {"plain": Path(2), "fast": Path(1)})[0] == "fast"


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    assert choose(tmp_path / "file" / "trials", {"plain": Path(2), "fast": Path(1)})[0] == "fast"


def one_of_two(rank, folder):
    module.nanoseconds = stated_time
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    ranks = Ranks(rank, 2, CPU)
    runs = {"plain": Path(5), "broken": Path(1, [10.0, OSError()][rank]), "uneven": Path([1, 9][rank]), "even": Path(4)}
    chosen, notices = choose(folder / str(rank), runs, ranks)
    assert chosen == "even" and notices[0] == "mlp: broken is not used: it failed on another rank"
    assert choose(folder / str(rank), runs, ranks) == (chosen, notices) and runs["plain"].calls == 1
    ranks.leave()


def test_ranks_decide_together_and_the_first_remembers(tmp_path):
    processes = [CONTEXT.Process(target=one_of_two, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0] and not (tmp_path / "1").exists()


def test_a_path_that_does_not_compile_is_dropped_even_when_errors_are_suppressed(tmp_path):
    def refuse(graph, inputs):
        raise RuntimeError("no compiler")

    runs = {"plain": lambda: [torch.ones(2) + 1], "fast": torch.compile(lambda: [torch.ones(2) * 2], backend=refuse)}
    with torch._dynamo.config.patch(suppress_errors=True):
        assert choose(tmp_path, runs, timed=False)[0] == "plain"
        assert torch._dynamo.config.suppress_errors


def test_a_real_trial_does_not_import_the_compiler(tmp_path):
    script = """
import pathlib, sys, torch
from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.harness.trials import Trials
trials = Trials(Ranks(0, 1, torch.device("cpu")), pathlib.Path(sys.argv[1]), "")
trials.choose("sum", dict.fromkeys("ab", lambda: [torch.ones(2)]), shapes=2, tolerance=0)
print(list(trials.engine), "torch._dynamo" in sys.modules)
"""
    assert run(sys.executable, "-c", script, str(tmp_path)).stdout == "['sum'] False\n"


def test_only_an_edit_to_tried_code_changes_the_fingerprint(tmp_path):
    assert all(list(ROOT.glob(pattern)) for pattern in module.TRIED)
    shutil.copytree(ROOT / "model", tmp_path / "model")
    before = fingerprint(tmp_path)
    (tmp_path / "model" / "gpt.py").write_text("")
    assert fingerprint(tmp_path) == before
    (tmp_path / "model" / "kernels" / "mlp.py").write_text("")
    assert fingerprint(tmp_path) != before
