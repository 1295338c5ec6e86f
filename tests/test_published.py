"""Models to and from `transformers`, which is the reference for GPT-2's and Llama's maths; and `train.init_from`."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from forking import Run
from running import ROOT, TINY, curve, run, summary, train
from test_train_fineweb import SMALL as FINEWEB
from tokenizers import Tokenizer, models, pre_tokenizers

from gpt_speedrun import scripts
from gpt_speedrun.configs import schema
from gpt_speedrun.configs.schema import MISTAKES
from gpt_speedrun.data import open_corpus
from gpt_speedrun.harness.analysis.alternatives import read_words
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.model import layers
from gpt_speedrun.scripts import race, sweep
from gpt_speedrun.scripts.export import load

SMALL = ["data.vocab_size=257", "data.val_tokens=64", "model.width=32", "model.head_dim=8", "train.steps=8"]
SMALL += ["train.seq_len=16", "train.batch_tokens=64", "train.compile=false", "train.precision=fp32"]
SMALL += ["train.warm_up=false"]
IDS = torch.randint(257, (3, 16), generator=torch.Generator().manual_seed(0)).index_fill_(1, torch.tensor(9), 256)
LLAMA = {"hidden_size": 32, "intermediate_size": 43, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"max_position_embeddings": 64, "rms_norm_eps": 1e-3, "rope_theta": 500.0}
THEIRS = {
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "llama": {"model_type": "llama", **LLAMA, "num_key_value_heads": 2},
    "biased": {"model_type": "llama", **LLAMA, "head_dim": 12, "attention_bias": True, "mlp_bias": True},
}


def speedrun(*arguments):
    dispatch(scripts, "speedrun", "", list(map(str, arguments)))


def published(folder, kind="gpt2", std=0.2):
    """A random model as `transformers` saves it. A Llama gets a tokenizer whose end-of-text is not its last id."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**THEIRS[kind], vocab_size=257, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += std * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if kind != "gpt2":
        pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.save(str(folder / "tokenizer.json"))
    return model


def exported(name, out):
    speedrun("export", name, "--out", out, "--format", "hf")
    return json.loads((out / "config.json").read_text())["model_type"]


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "trunk"
    extras = ["model.document_mask=true", "model.unigram_bias=true", "model.ngram_sharded=true"]
    train(folder, *TINY, *extras, "train.windows=[4,8]", "train.save_every=6", "train.warm_up=false")
    torch.set_flush_denormal(False)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(str(n * n) for n in range(600)))
    return tmp_path / "text.txt"


@pytest.mark.parametrize("kind", THEIRS)
def test_their_model_gives_their_logits_here_and_goes_back_as_it_came(kind, tmp_path):
    theirs = published(tmp_path / "in", kind)
    assert_close(load(tmp_path / "in").model.logits(IDS), theirs(IDS).logits)
    assert exported(tmp_path / "in", tmp_path / "out") == theirs.config.model_type
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(again(IDS).logits, theirs(IDS).logits)
    ours, tokenizer = load(tmp_path / "out").tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer("déjà  vu\n").input_ids == ours.encode("déjà  vu\n")
    assert tokenizer.eos_token_id == again.generation_config.eos_token_id == ours.end_of_text


def test_sample_and_eval_agree_with_transformers(tmp_path, text, capsys):
    theirs = published(tmp_path / "in", "llama")
    tokenizer = load(tmp_path / "in").tokenizer
    speedrun("eval", tmp_path / "in", "--text", text, "--limit", 50, "--json")
    ids = torch.tensor([[0, *tokenizer.encode(text.read_text())[:50]]])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-5)
    speedrun("sample", tmp_path / "in", "--prompt", "0 1", "--temperature", 0, "--tokens", 20)
    wanted = tokenizer.decode_bytes(theirs.generate(ids[:, :4], max_new_tokens=20)[0, 1:].tolist())
    assert capsys.readouterr().out == wanted.decode(errors="replace") + "\n"


@pytest.mark.parametrize(
    ("recipe", "setting", "kind"),
    [
        ("nanogpt", "model.tie_head=false", "gpt2"),
        ("llama", "model.norm=rms", "llama"),
        ("llama", "train.windows=[5]", "speedrun"),
    ],
)
def test_a_run_becomes_their_class_if_it_is_one(recipe, setting, kind, tmp_path):
    train(tmp_path / "run", f"baselines/{recipe}_cpu", *SMALL, setting)
    assert exported(tmp_path / "run", tmp_path / "out") == kind
    if kind != "speedrun":
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert_close(theirs(IDS).logits, load(tmp_path / "run").model.logits(IDS))


def test_an_edited_model_does_not_pass_for_a_llama(tmp_path, monkeypatch, capsys):
    published(tmp_path / "in", "llama")
    monkeypatch.setitem(layers.ACTIVATIONS, "swiglu", lambda x: 1.01 * layers.swiglu(x))
    assert exported(tmp_path / "in", tmp_path / "out") == "speedrun"
    assert "does not compute what LlamaForCausalLM does" in capsys.readouterr().err


ELSEWHERE = """
import importlib.util, torch
from transformers import AutoModelForCausalLM

assert not importlib.util.find_spec("gpt_speedrun")
AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True).save_pretrained("again")
model, ids = AutoModelForCausalLM.from_pretrained("again", trust_remote_code=True), torch.load("ids.pt")
mask = torch.arange(16) >= torch.tensor([[0], [5], [2]])
output, padded = model(ids, labels=ids), model(ids, attention_mask=mask.long())
text = model.generate(ids[:, 2:8], attention_mask=mask[:, 2:8].long(), max_new_tokens=12, min_new_tokens=12)
rough = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True, dtype="bfloat16")(ids).logits
torch.save([output.logits, output.loss, padded.logits, text, rough], "results.pt")
"""


def test_any_other_model_runs_there_on_its_own_files(tmp_path):
    train(trunk := tmp_path / "run", *FINEWEB, "model.ngram_bf16=true", "train.val_seq_len=16", "train.val_every=0")
    assert exported(trunk, tmp_path / "out") == "speedrun"
    assert (tmp_path / "out" / "model" / "layers.py").read_bytes() == (ROOT / "model" / "layers.py").read_bytes()
    assert str(tmp_path) not in (tmp_path / "out" / "config.json").read_text()
    torch.save(IDS, tmp_path / "ids.pt")
    run(sys.executable, "-c", ELSEWHERE, cwd=tmp_path, env={"PYTHONPATH": "", "HF_MODULES_CACHE": str(tmp_path / "m")})

    (logits, loss, padded, text, rough), model = torch.load(tmp_path / "results.pt"), load(trunk).model
    assert_close(logits, model.logits(IDS, 8))
    assert 0 < (rough - logits).abs().max() < 0.2
    assert_close(loss, model.score(IDS[:, :-1], IDS[:, 1:], 8) / 45)
    assert_close(padded[1:2, 5:], model.logits(IDS[1:2, 5:], 8))
    assert torch.equal(text[1, 6:], model.logits(text[1:2, 3:-1], 8)[0, 2:].argmax(-1))
    shutil.copy(tmp_path / "out" / "tokenizer.json", tmp_path / "again")
    for folder in ("out", "again"):
        assert torch.equal(load(tmp_path / folder).model.logits(IDS, 8), model.logits(IDS, 8))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, "only gpt2 and llama"),
        ({"scale_attn_by_inverse_layer_idx": True}, "only False is supported"),
        ({"n_layer": 3}, "no h.2.ln_1.weight"),
        ({"n_inner": 64}, "does not fit"),
        ({"n_embd": None}, "damaged"),
    ],
)
def test_a_model_that_we_cannot_compute_is_refused(tmp_path, change, words):
    published(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(MISTAKES, match=words):
        load(tmp_path)


def test_fine_tuning_needs_only_a_model_and_a_text(tmp_path, text, capsys):
    published(tmp_path / "in", "llama", std=0)
    train(tmp_path / "run", f"train.init_from={tmp_path / 'in'}", f"data.source={text}")
    losses = curve(tmp_path / "run", "val_loss")
    assert losses[-1] < losses[0] - 0.1 and set(summary(tmp_path / "run")["routes"].values()) == {"adamw"}
    shutil.rmtree(tmp_path / "in")
    assert train(tmp_path / "run", str(tmp_path / "run")) == 0 and load(tmp_path / "run").tokenizer.end_of_text == 0


def test_shorter_rows_keep_all_the_learned_positions(tmp_path, text):
    theirs, start = published(tmp_path / "in"), [f"train.init_from={tmp_path / 'in'}", f"data.source={text}"]
    train(tmp_path / "run", *start, "train.seq_len=16", "train.steps=1", "train.batch_tokens=16")
    assert torch.equal(load(tmp_path / "run").model.position[16:], theirs.transformer.wpe.weight[16:])
    for setting, words in [
        ("train.seq_len=128", "has 64 positions"),
        ("data.vocab_size=300", "reads the 257 ids"),
        ("model.layers=3", "weights do not fit"),
    ]:
        with pytest.raises(MISTAKES, match=words):
            train(tmp_path / "other", *start, setting)


def test_a_branch_goes_on_from_the_trunks_weights_settings_and_place_in_the_text(trunk, tmp_path):
    halfway = trunk / "checkpoints" / "step_000006.safetensors"
    Run(tmp_path / "run", f"train.init_from={halfway}", "train.steps=3", ranks=2).ends_with(0)
    assert curve(tmp_path / "run", "val_loss")[0] == pytest.approx(curve(trunk, "val_loss")[1], abs=1e-5)
    before, after = (schema.load([str(folder)]) for folder in (trunk, tmp_path / "run"))
    assert (after.optim, after.model, after.train.windows) == (before.optim, before.model, [4])
    rows, later = (open_corpus(config.data, 16, 1, print).train_rows(0, 80, config.seed) for config in (before, after))
    assert (later[:8] == rows[6 * 12 :]).all()
    assert schema.load([str(tmp_path / "run" / "config.yaml")]).data == after.data
    assert schema.load([f"train.init_from={tmp_path / 'run'}"]).data.skip_tokens == (6 + 3) * 192


def test_a_race_and_a_sweep_start_from_the_same_defaults(trunk, text):
    line = [f"train.init_from={trunk}", f"data.source={text}"]
    words = read_words(line)
    assert schema.load(race.command_lines(words, {})[0][1]) == sweep.loader(words, 1)({}) == schema.load(line)


def test_a_config_keeps_its_optimizers_and_loses_its_architecture(trunk, tmp_path, text):
    config = schema.load(["baselines/nanogpt", f"train.init_from={trunk}", "model.softcap=20"])
    assert (config.optim.hidden.adamw.lr, config.model.width, config.model.softcap) == (6e-4, 32, 20)
    assert (config.model.positions, config.data.vocab_size, config.data.skip_tokens) == ("rotary", 257, 0)
    (tmp_path / "mine.yaml").write_text(json.dumps({"train.init_from": str(trunk), "data.source": str(text)}))
    assert schema.load([str(tmp_path / "mine.yaml")]) == schema.load(
        [f"train.init_from={trunk}", f"data.source={text}"]
    )
