"""An export works in the tools that come next, has its own tokenizer, and says what it is."""

import getpass
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from transformers import AutoTokenizer

import convert
import generate
import prepare
import train
from config import UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    ROOT,
    SMALL,
    metrics_of,
    prose,
    random_params,
    run_gpt,
    run_small,
    write_jsonl,
)
from plaintrain.inputs.tokenizer import load_tokenizer, save_tokenizer, train_bpe
from plaintrain.runs import model_card, summary
from plaintrain.runs.setup import open_run

pytestmark = pytest.mark.usefixtures("corpus_file")
LLAMA = replace(FAMILIES["llama"], decoder_layers=1)
FINETUNE = "--preset finetune --seq-len 64 --batch-size 8 --predictions 0 --no-jax-smi".split()  # noqa: SIM905


def read(path):
    return json.loads(Path(path).read_text())


def update(path, **changes):
    Path(path).write_text(json.dumps(read(path) | changes))


def write_pairs(name, count=12, words=100):
    texts = [" ".join(text.split()[:words]) for text in prose(count, seed=len(name))]
    pairs = [{"source": text[:60], "target": text[:9]} for text in texts]
    Path(name).write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


@pytest.mark.slow
def test_an_export_passes_on_its_bases_files_and_keys_even_once_the_base_is_gone():
    convert.export(
        Path("base"), random_params(LLAMA), LLAMA, load_tokenizer("bytes", for_decoder=True)
    )
    Path("base/tokenizer.model").write_bytes(b"pieces")
    rope = {"rope_type": "default", "rope_theta": 1e4}
    update(
        "base/config.json",
        mine=[1],
        _name_or_path="/home/a/b",
        torch_dtype="bfloat16",
        rope_parameters=rope,
    )
    update("base/tokenizer_config.json", extra_special_tokens=["<mask>"], name_or_path="/home/a/b")
    flags = [
        *FINETUNE,
        "--init",
        "base",
        "--data",
        "data.jsonl",
        "--model.rope-base",
        "500",
        "--out",
        "run",
    ]
    train.main([*flags, "--steps", "1"])
    shutil.rmtree("base")
    shutil.rmtree("run/model")
    train.main([*flags, "--steps", "2"])
    train.main(
        [*FINETUNE, "--init", "run@2", "--data", "data.jsonl", "--steps", "0", "--out", "child"]
    )
    for folder in Path("run/model"), Path("child/model"):
        config = read(folder / "config.json")
        assert (folder / "tokenizer.model").read_bytes() == b"pieces"
        assert config["mine"] == [1] and not config.keys() & {"torch_dtype", "rope_parameters"}
        assert convert.load_config(folder).rope_base == 500
        assert "extra_special_tokens" not in read(folder / "tokenizer_config.json")
        assert "<mask>" in AutoTokenizer.from_pretrained(folder).all_special_tokens
        assert not any(b"/home/a" in file.read_bytes() for file in folder.iterdir())


def test_a_new_gpt2_has_the_key_that_llama_cpp_reads():
    convert.export(Path("model"), random_params(FAMILIES["gpt"]), FAMILIES["gpt"], BYTES)
    assert read("model/config.json")["n_ctx"] == 64


@pytest.mark.slow
def test_ctranslate2_gives_the_loss_of_a_trained_bart():
    import ctranslate2

    pairs = write_pairs("pairs.jsonl")
    data = "--data", "pairs.jsonl", "--eval-data", "pairs.jsonl", "--seq-len", 64
    run_small(*data, "--steps", 3, "--optim.warmup-steps", 0, "--no-keep-best", "--out", "run")
    ctranslate2.converters.TransformersConverter("run/model").convert("converted")
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    sources, targets = (
        [tokenizer.convert_ids_to_tokens(tokenizer(pair[side]).input_ids) for pair in pairs]
        for side in ("source", "target")
    )
    results = ctranslate2.Translator("converted").score_batch(sources, [t[:-1] for t in targets])
    loss = -np.mean([each for result in results for each in result.log_probs])
    assert loss == pytest.approx(metrics_of("run", "eval_loss")[-1]["eval_loss"], abs=1e-4)


# --- Tokenizers ---


def only_a_word_list():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "river", "."]
    Path("it's/vocab.txt").write_text("\n".join(words))
    return "BertTokenizer"


def only_sentencepiece():
    file = io.BytesIO()
    options = {"vocab_size": 60, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(60)), model_writer=file, **options
    )
    Path("it's/tokenizer.model").write_bytes(file.getvalue())
    return "LlamaTokenizer"


@pytest.mark.parametrize(
    ("family", "write"), [("bart", only_a_word_list), ("llama", only_sentencepiece)]
)
def test_a_model_never_gets_the_presets_tokenizer_and_the_error_converts_its_own(family, write):
    convert.export(Path("it's"), random_params(FAMILIES[family]), FAMILIES[family], BYTES)
    Path("it's/tokenizer.json").unlink()
    flags = [*FINETUNE, "--init", "it's", "--data", "data.jsonl"]
    with pytest.raises(UserError, match="Name the --tokenizer"):
        open_run(parse_args(flags))
    assert open_run(parse_args([*flags, "--tokenizer", "bytes"])).cfg.tokenizer == "bytes"

    Path("it's/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": write()}))
    expected = AutoTokenizer.from_pretrained("it's")(
        "the river.", add_special_tokens=False
    ).input_ids
    for preset in "finetune", "gpt_tiny":
        with pytest.raises(UserError, match="To convert its") as error:
            open_run(parse_args([*flags, "--preset", preset]))
    python, option, code = shlex.split(str(error.value).splitlines()[-1])
    assert (python, option) == ("python", "-c")
    exec(code, {})
    assert open_run(parse_args(flags)).text.tokenizer.backend.encode("the river.").ids == expected


def test_the_summary_gives_bytes_per_token_and_suggests_a_bpe_where_that_is_poor():
    save_tokenizer(train_bpe(prose(60), 400), Path("english"))
    write_jsonl(Path("uk.jsonl"), [f"{'річка ' * n}" for n in range(1, 40)])

    def summarize(*flags):
        return summary.of_run(open_run(parse_args([*SMALL, "--tokenizer", "english", *flags])), 0)

    poor = summarize("--data", "uk.jsonl")
    assert "1.0 bytes per token" in poor and "--tokenizer bpe:32000" in poor
    assert "bpe:32000" not in summarize() + summarize(
        "--data", "uk.jsonl", "--tokenizer", "bpe:261"
    )


# --- The trained length ---


@pytest.mark.slow
def test_the_export_has_the_longest_length_that_it_or_its_base_was_trained_on(capsys):
    def max_length(run):
        return AutoTokenizer.from_pretrained(f"{run}/model").model_max_length

    run_gpt("--steps", 1, "--seq-len", 24, "--out", "base")
    assert max_length("base") == 24 and "trained on" not in capsys.readouterr().out
    run_gpt("--init", "base", "--steps", 0, "--out", "scored")
    assert max_length("scored") == 24
    assert (
        "sequences of 48 tokens, and the model is trained on at most 24" in capsys.readouterr().out
    )
    generate.main(["base@1", "--prompt", "a" * 30, "--max-new-tokens", "1"])
    assert "31 tokens, and the model was trained on at most 24" in capsys.readouterr().err

    write_jsonl(Path("short.jsonl"), [f"{n}" for n in range(10, 60)])
    run_gpt("--init", "base", "--data", "short.jsonl", "--steps", 1, "--out", "short")
    assert max_length("short") == 24 and "up to 24" not in capsys.readouterr().out
    run_gpt("--init", "short", "--steps", 1, "--out", "long")
    assert max_length("long") == 48 and "up to 24 tokens" in capsys.readouterr().out


# --- The model card ---


@pytest.mark.slow
def test_the_card_has_the_runs_facts_and_a_snippet_that_runs_and_is_the_users_to_edit(capsys):
    flags = "--data", Path("data.jsonl").resolve(), "--out", "run"
    run_gpt("--steps", 1, *flags)
    run_gpt("--steps", 2, "--no-keep-best", *flags)
    card = Path("run/model/README.md").read_text()
    tokens = metrics_of("run", "tokens")[-1]["tokens"]
    loss = metrics_of("run", "eval_loss")[-1]["eval_loss"]
    assert f"2 steps, {tokens:,} target tokens" in card and f"loss: {loss:.4f}" in card
    assert "Architecture: gpt2" in card and "Data: data.jsonl\n" in card
    capsys.readouterr()
    exec(re.search(r"(?s)```python\n(.*)```", card)[1].replace("MODEL", "run/model"), {})
    assert capsys.readouterr().out.startswith("Your text")
    Path("run/model/README.md").write_text(card + "Mine.")
    run_gpt("--steps", 3, "--no-keep-best", *flags)
    assert Path("run/model/README.md").read_text() == card + "Mine."


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/home/alice/news/*.parquet", "news"),
        ("/home/alice", "(local)"),
        (f"/data/{getpass.getuser()}-notes.txt", "(local)"),
        ("gs://private-bucket", "(local)"),
        ("https://a:b@host/x/wiki.txt?sig=1", "wiki.txt"),
        ("runs/base/model", "base"),
        ("a<b>.txt", r"a\<b\>.txt"),
    ],
)
def test_the_card_names_no_path_and_no_user(path, name):
    assert model_card._local_name(path) == name


# --- The guide ---


@pytest.mark.slow
def test_the_guides_commands_run_at_tiny_size(capsys):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("\n\n".join(f"Річка {text}" for text in prose(60)))
    write_pairs("train.jsonl")
    write_pairs("valid.jsonl", 3)
    size = SMALL[SMALL.index("--model.width") : SMALL.index("--model.dropout")]
    short = ["--steps", "2", "--seq-len", "48", "--batch-size", "8", "--predictions", "0"]
    guide = (ROOT / "docs/guide.md").read_text()
    commands = [shlex.split(line)[1:] for line in re.findall(r"(?m)^python .*", guide)]
    assert [script for script, *_ in commands[-2:]] == ["generate.py", "examples/rouge.py"]
    for script, *flags in commands[:-1]:
        if script != "generate.py":
            flags += short if "--init" in flags else short + size
        {"prepare.py": prepare, "train.py": train, "generate.py": generate}[script].main(flags)
    script, *flags = commands[-1]
    scores = subprocess.run([sys.executable, ROOT / script, *flags], capture_output=True, text=True)
    assert re.match(r"rouge1: \d", scores.stdout), scores.stderr
    assert "Base model: pretrained" in Path("runs/summarizer/model/README.md").read_text()
