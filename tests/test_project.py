"""Rules that hold the project's shape."""

import ast
import re
import sys

import pytest
from running import ROOT, run

from gpt_speedrun.configs.schema import Config
from gpt_speedrun.harness.reference import entries, markdown

LIBRARIES = ("data", "harness", "model", "optim")


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_imports_no_other_part(library):
    parts = {*LIBRARIES, "gpt_speedrun", "configs", "scripts", "train_gpt"}
    for path in (ROOT / library).rglob("*.py"):
        depth = len(path.relative_to(ROOT / library).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= depth and (node.level or node.module.partition(".")[0] not in parts), path
            elif isinstance(node, ast.Import):
                assert not {alias.name.partition(".")[0] for alias in node.names} & parts, path


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15 on")
def test_help_and_config_errors_do_not_wait_for_torch():
    for arguments, status in ((["--help"], 0), (["bench", "--help"], 0), (["train", "no.such=key"], 2)):
        imports = run(
            sys.executable, "-X", "importtime", "-m", "gpt_speedrun.scripts", *arguments, status=status
        ).stderr
        assert "omegaconf" in imports and not re.search(r"\| +(torch|scipy|matplotlib|wandb)$", imports, re.MULTILINE)


def test_the_config_reference_is_current_and_explains_every_key():
    assert all(meaning for _, _, meaning in entries(Config()))
    assert markdown(Config()) in (ROOT / "docs" / "config.md").read_text(encoding="utf-8")


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
