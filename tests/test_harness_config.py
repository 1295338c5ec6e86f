import os
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt_speedrun.configs import fitting
from gpt_speedrun.configs.schema import MISTAKES, RECIPES, Config, load
from gpt_speedrun.data import open_corpus
from gpt_speedrun.harness.config_files import key_types, settings, to_yaml

KEYS = [key for key, _ in key_types(Config)]


@pytest.mark.parametrize("path", sorted(RECIPES.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_survives_saving(path, tmp_path):
    config = load([path.relative_to(RECIPES).with_suffix("").as_posix()])
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load([str(tmp_path / "saved.yaml")]) == config


def test_overrides_beat_a_file_which_beats_what_it_extends(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: smoke\nseed: 1\ntrain: {steps: 7, val_every: 3}\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain.steps: 9\nseed: 2\nmodel:\n")
    config = load([str(tmp_path / "mine.yaml"), "seed=3"])
    assert (config.seed, config.train.steps, config.train.val_every, config.data.vocab_size) == (3, 9, 3, 257)


def test_values_as_people_type_them(tmp_path):
    (tmp_path / "windows.yaml").write_bytes(b"\xef\xbb\xbftrain:\r\n  steps: 1e3\r\n  batch_tokens: 8_192\r\n")
    overrides = ["optim.hidden.muon.lr=1e-2", "train.candidates=512", "train.compile=False", "run.dir=007"]
    config = load([str(tmp_path / "windows.yaml"), *overrides])
    assert (config.train.steps, config.train.batch_tokens, config.optim.hidden.muon.lr) == (1000, 8192, 0.01)
    assert (config.train.candidates, config.train.compile, config.run.dir) == ([512], False, "007")


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("train.step=5", "did you mean train.steps?"),
        ("optim.hidden.lr=0.1", "did you mean optim.hidden.muon.lr?"),
        ("optim.head.lr=0.1", "did you mean optim.head.softmax_muon.lr?"),
        ("steps=5", "did you mean train.steps?"),
        ("model=3", "is a section"),
        ("train.steps=0", "at least 1"),
        ("train.steps=many", "a whole number"),
        ("train.steps=2.5", "a whole number"),
        ("train.target_loss=nan", "a number"),
        ("train.compile=maybe", "auto or true or false"),
        ("optim.hidden.use=sgd", "muon or soap"),
        ("train.batch_tokens=1000", "train.batch_tokens=1024 would work"),
        ("model.head_dim=30", "model.head_dim=32 would work"),
        ("train.steps", "write key=value"),
    ],
)
def test_a_bad_setting_says_what_would_work(argument, words):
    with pytest.raises(MISTAKES) as refusal:
        load(["smoke", argument])
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"extends: bad.yaml", "extends itself"),
        (b"extends: nowhere", "the recipes are"),
        (b"seed: 1\ntrain:\n\tsteps: 3", "line 3"),
        (b"seed: 1\nseed: 2", "duplicate"),
        (b"- 1\n- 2", "key: value"),
        ("seed: 1".encode("utf-16"), "UTF-8"),
        (b"seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        (b"seed: ${oc.env:SHLVL,1}", "whole number"),
        (b"#" * 2**21, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(tmp_path, content, words):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(MISTAKES, match=words):
        load([str(tmp_path / "bad.yaml")])


def test_a_config_cannot_read_the_environment(tmp_path):
    assert os.environ["PATH"]
    (tmp_path / "theirs.yaml").write_text("wandb:\n  group: ${oc.env:PATH}\n")
    assert load([str(tmp_path / "theirs.yaml")]).wandb.group == "${oc.env:PATH}"


@given(
    st.lists(st.sampled_from(["${", "}", "\\", "a", " ", "#", ": ", "'", '"', "é", "1", "[", "no", "?"]), min_size=1)
)
def test_text_stays_text(tmp_path_factory, pieces):
    text, path = "".join(pieces), tmp_path_factory.getbasetemp() / "text.yaml"
    config = load(["smoke", f"wandb.group={text}"])
    path.write_text(to_yaml(config), encoding="utf-8")
    assert config.wandb.group == load([str(path)]).wandb.group == text


@given(st.sampled_from(KEYS), st.one_of(st.integers(), st.floats(), st.text(max_size=6), st.lists(st.integers(-1, 9))))
def test_any_override_is_taken_alone_or_refused_by_name(key, value):
    try:
        after = settings(load(["smoke", f"{key}={value}"]))
    except MISTAKES as refusal:
        assert key.rpartition(".")[2] in str(refusal)
    else:
        changed = {name for name, old in settings(load(["smoke"])).items() if after[name] != old}
        assert changed <= ({key, "train.target_loss"} if key.startswith("data.") else {key})


@pytest.fixture
def text(tmp_path):
    """About 20,000 tokens of bytes, with no passage twice."""
    random = Random(0)
    (tmp_path / "text.txt").write_text(" ".join(f"{random.getrandbits(16):x}" for _ in range(4500)))
    return [f"data.source={tmp_path / 'text.txt'}", "data.vocab_size=257"]


def test_the_default_run_takes_one_pass_over_a_users_text_with_no_target(text, tmp_path, capsys):
    config = load(text)
    one_pass = open_corpus(config.data, config.train.seq_len, 1, print).rows_per_pass * config.train.seq_len
    assert config.train.steps * config.train.batch_tokens == one_pass and config.train.steps > 30
    assert config.train.target_loss is None and "% of the text's" in capsys.readouterr().err
    (tmp_path / "mine.yaml").write_text("extends: quickstart\n" + "\n".join(text).replace("=", ": "))
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load([str(tmp_path / "mine.yaml")]) == load([str(tmp_path / "saved.yaml")]) == config


def test_a_length_a_batch_or_a_target_that_the_user_set_is_obeyed(text, monkeypatch):
    train = load([*text, "train.steps=150", "train.target_loss=2"]).train
    assert (train.steps, train.batch_tokens, train.target_loss) == (150, 8192, 2)
    train = load([*text, "train.batch_tokens=4096", "train.val_every=25"]).train
    assert (train.steps, train.batch_tokens, train.seq_len, train.val_every) == (4, 4096, 1024, 25)
    monkeypatch.setattr(fitting, "MOST_STEPS", 7)
    assert load(text).train.steps == 7


def test_only_a_target_for_stdlib_is_dropped():
    lines = [
        "smoke data.source=mine",
        "quickstart data.vocab_size=257",
        "quickstart data.source=stdlib",
        "fineweb data.source=mine",
    ]
    assert [load(line.split()).train.target_loss for line in lines] == [None, None, 2.0, 3.28]


@pytest.mark.parametrize(("text", "roles"), [("[ngram,head]", ["ngram", "head"]), ("ngram", ["ngram"]), ("[]", [])])
def test_a_list_of_words_is_typed_with_or_without_brackets(text, roles):
    assert load([f"optim.average.skip={text}"]).optim.average.skip == roles
