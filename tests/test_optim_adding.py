"""The manual's recipe for a new optimizer, followed to the letter in a copy of the source."""

import re
import shutil

import pytest
from running import ROOT, TINY, curve, python, run, summary

from gpt_speedrun.harness.source import source_files
from gpt_speedrun.optim import class_in
from gpt_speedrun.optim.config import OptimError


def test_one_file_and_one_line_give_keys_training_and_sharding(tmp_path):
    manual = (ROOT / "docs" / "optimizers.md").read_text(encoding="utf-8").partition("## Adding an optimizer")[2]
    module, line = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    copy = tmp_path / "copy"
    for file in [
        *source_files(ROOT),
        ROOT / "gpt_speedrun.py",
        *ROOT.glob("configs/*.yaml"),
        *ROOT.glob("scripts/*.py"),
    ]:
        (copy / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy / file.relative_to(ROOT))
    (copy / "optim" / "lion.py").write_text(module)
    config = copy / "optim" / "config.py"
    config.write_text(config.read_text().replace("    # Your own,", f"{line}    # Your own,"))

    assert "optim.hidden.lion.beta" in run(*python(), "-m", "gpt_speedrun.scripts", "keys", cwd=copy).stdout
    trainer, only_lion = copy / "train_gpt.py", [*TINY, "optim.hidden.use=lion"]
    run(*python(2), trainer, *only_lion, f"run.dir={tmp_path / 'lion'}")
    run(*python(), trainer, *only_lion, "optim.hidden.lion.lr=0", f"run.dir={tmp_path / 'frozen'}")
    assert summary(tmp_path / "lion")["routes"]["hidden"] == "lion"
    assert curve(tmp_path / "lion")[-1] != pytest.approx(curve(tmp_path / "frozen")[-1], abs=1e-3)


@pytest.mark.parametrize("name", ["no_such", "schedule"])
def test_a_missing_file_or_class_is_named(name):
    with pytest.raises(OptimError, match=f"needs a class .* in .*{name}.py"):
        class_in(name)
