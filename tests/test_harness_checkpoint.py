import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_speedrun.harness import checkpoint
from gpt_speedrun.harness.errors import UsageError

MODEL = {
    "w": torch.arange(6.0).view(2, 3),
    "half": torch.ones(2, dtype=torch.bfloat16) / 3,
    "scalar": torch.tensor(0.5),
}
OPTIM = {"w/step": torch.tensor(7), "w/empty": torch.zeros(0, 3)}


def at(step):
    return checkpoint.Checkpoint(step, 1.25, MODEL, OPTIM)


def assert_intact(read, step):
    assert (read.step, read.train_seconds) == (step, 1.25)
    torch.testing.assert_close((read.model, read.optim), (MODEL, OPTIM), rtol=0, atol=0)


def test_only_the_newest_are_kept(tmp_path):
    for step in (1, 2, 10):
        checkpoint.save(tmp_path, at(step), keep=2)
    assert list(checkpoint.saved_steps(tmp_path)) == [10, 2]
    assert_intact(checkpoint.read_latest(tmp_path, print), 10)


def test_a_cut_checkpoint_is_passed_over_with_a_warning(tmp_path):
    for step in (10, 20):
        checkpoint.save(tmp_path, at(step), keep=2)
    paths, warnings = checkpoint.saved_steps(tmp_path), []
    paths[20].write_bytes(paths[20].read_bytes()[:-4])
    assert_intact(checkpoint.read_latest(tmp_path, warnings.append), 10)
    assert "step_000020" in warnings[0]
    paths[10].write_bytes(b"")
    with pytest.raises(UsageError, match="no earlier one"):
        checkpoint.read_latest(tmp_path, warnings.append)


def test_format_1_names_move_under_attention_and_the_mlp(tmp_path, monkeypatch):
    moved = {"qkv.bias": "attention.", "out.weight": "attention.", "value_mix": "attention.", "up.weight": "mlp."}
    moved |= {"down.bias": "mlp.", "mlp_norm.gain": "", "ngram_mix": "", "upper.weight": ""}
    names = {f"blocks.11.{old}": f"blocks.11.{module}{old}" for old, module in moved.items()} | {"token": "token"}

    def state(names):
        return [{name + key: torch.tensor(i) for i, name in enumerate(names)} for key in ("", "/exp_avg")]

    for version, wanted in (2, names), (1, names.values()):
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "FORMAT", version)
            checkpoint.write(tmp_path / "weights", checkpoint.Checkpoint(1, 0.0, *state(names)))
        read = checkpoint.read(tmp_path / "weights")
        assert [read.model, read.optim] == state(wanted)


def test_a_later_format_is_refused_rather_than_passed_over(tmp_path, monkeypatch):
    checkpoint.save(tmp_path, at(1), keep=2)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 99)
        checkpoint.save(tmp_path, at(2), keep=2)
    with pytest.raises(UsageError, match="upgrade"):
        checkpoint.read_latest(tmp_path, print)


@settings(max_examples=400)
@given(st.floats(0, 1), st.binary(max_size=3), st.integers(0, 3) | st.just(10**6))
def test_a_mangled_checkpoint_is_refused_or_unharmed(tmp_path_factory, where, inserted, removed):
    path = tmp_path_factory.getbasetemp() / "mangled.safetensors"
    if not (original := path.with_suffix(".original")).exists():
        checkpoint.write(original, at(3))
    content = original.read_bytes()
    place = int(where * len(content))
    path.unlink(missing_ok=True)
    path.write_bytes(content[:place] + inserted + content[place + removed :])
    try:
        read = checkpoint.read(path)
    except UsageError:
        return
    assert_intact(read, 3)
