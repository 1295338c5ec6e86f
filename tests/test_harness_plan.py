import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt_speedrun.harness.clock import Clock
from gpt_speedrun.harness.config import TrainConfig
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.plan import Plan, micro_batches
from gpt_speedrun.harness.summary import outcome

sizes = st.lists(st.integers(1, 4), min_size=1, max_size=5)


@given(st.integers(1, 40), sizes, sizes, st.integers(1, 5), st.integers(1, 7))
def test_every_row_is_read_once_on_any_number_of_ranks(steps, ramp, windows, ranks, most):
    plan = Plan(TrainConfig(steps=steps, seq_len=4, batch_tokens=20, batch_ramp=ramp, windows=windows), 257, ranks)
    read = []
    for step in range(steps):
        passes = [rows for rank in range(ranks) for rows in micro_batches(plan.rows(step), rank, ranks, most)]
        assert all(1 <= len(rows) <= most for rows in passes)
        assert sum(map(len, passes)) == 5 * ramp[step * len(ramp) // steps]
        assert plan.stage(step).window == windows[step * len(windows) // steps]
        read += [row for rows in passes for row in rows]
    assert read == list(range(len(read)))
    assert plan.tokens(steps) == 4 * len(read)


def test_fewer_rows_than_ranks_is_refused():
    with pytest.raises(UsageError, match="batch_tokens=192 would work"):
        Plan(TrainConfig(seq_len=64, batch_tokens=128), 257, 3)


def test_the_clock_counts_queued_work_and_skips_pauses():
    time = {"now": 100.0, "queued": 0.0}

    def synchronize():
        time["now"], time["queued"] = time["now"] + time["queued"], 0.0

    clock = Clock(synchronize, now=lambda: time["now"])
    for step in range(10):
        time["queued"] += 1
        if step % 5 == 4:
            with clock.paused():
                time["queued"] += 5
    assert clock.read() == 10


@pytest.mark.parametrize(
    ("losses", "status", "step"),
    [([5, 2.9, 2.8], "finished", 1), ([5, 2.9, 3.1], "finished", None), ([5, 2.9], "diverged", None)],
)
def test_only_a_run_that_ends_under_the_target_has_met_it(losses, status, step):
    rows = [{"step": i, "tokens": i, "train_seconds": i, "val_loss": loss} for i, loss in enumerate(losses)]
    assert outcome(rows, status, 3.0)["steps_to_target"] == step
