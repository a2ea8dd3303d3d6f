"""A prompt to an export, in transformers or in generate.py, has the ids that training had."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import convert
import data
import generate
from config import parse_args
from helpers import SMALL_GPT, prose, published, random_params
from plaintrain.inputs.tokenizer import train_bpe
from plaintrain.runs.setup import open_run

PROMPT, ANSWER = "In  1984, the <s> caf\u0065\u0301's river said: ", "grey stone"
TEXTS = [*prose(30), *[f"{PROMPT}{ANSWER} <|>\nuser assistant im_start end"] * 30]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def saved(backend, **settings):
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    Path("words").mkdir()
    backend.save("words/tokenizer.json")
    Path("words/tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": CHATML}))
    return "words"


def byte_level(digits=False):
    """With <s> as an ordinary piece, as in Qwen's."""
    layout = json.loads(train_bpe(TEXTS, 400).backend.to_str()) | {"added_tokens": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps(layout))
    backend.add_special_tokens(["<|endoftext|>"])
    if digits:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), backend.pre_tokenizer]
        )
    return backend


def llama(legacy):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    words = [word for text in TEXTS for word in text.split(" ")]
    backend.train_from_iterator(words, trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"]))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return saved(
        backend, tokenizer_class="LlamaTokenizer", legacy=legacy, bos_token="<s>", eos_token="</s>"
    )


TOKENIZERS = {
    "bytes": lambda: "bytes",
    "bpe": lambda: "bpe:400",
    "qwen": lambda: saved(byte_level(), bos_token=None, eos_token="<|endoftext|>"),
    "digits": lambda: saved(
        byte_level(True), tokenizer_class="GPT2Tokenizer", eos_token="<|im_end|>"
    ),
    "llama": lambda: llama(False),
    "llama legacy": lambda: llama(True),
    "gpt2": lambda: str(published("openai-community/gpt2")),
    "smollm2": lambda: str(published("HuggingFaceTB/SmolLM2-135M-Instruct")),
}


def opened(name, records, flag=""):
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    given = f"--preset llama_tiny --tokenizer {name} --data a.jsonl --eval-data a.jsonl"
    sizes = "--seq-len 200 --model.max-positions 200"
    return open_run(parse_args([*SMALL_GPT, *f"{given} {sizes} {flag}".split()]))


def exported(run):
    convert.export(Path("model"), random_params(run.cfg.model), run.cfg.model, run.text.tokenizer)
    return AutoTokenizer.from_pretrained("model")


def given_to_the_model(monkeypatch, prompt, **options):
    seen = []
    monkeypatch.setattr(generate, "generate_ids", lambda *given, **_: seen.extend(given[3]) or [[]])
    generate.complete(generate.load("model"), [prompt], **options)
    return seen[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "pair", "chat", "templated", "templated pair"])
@pytest.mark.parametrize(
    ("name", "flag"),
    [(n, "") for n in TOKENIZERS] + [(n, "--model.qkv-biases") for n in ("bytes", "bpe", "llama")],
)
def test_a_prompt_has_the_ids_that_training_had(name, flag, kind, monkeypatch):
    words, prompt = TOKENIZERS[name](), PROMPT.replace("<s>", "<s>" if name == "qwen" else "old")
    asked, answer = [{"role": "user", "content": prompt}], ANSWER
    if kind.startswith("templated"):
        marks = {"bytes": "<s> </s>", "bpe": "<s> </s>", "gpt2": "<|endoftext|> <|endoftext|>"}
        opening, closing = marks.get(name, "<|im_start|> <|im_end|>").split()
        prompt, answer = f"{opening}user\n{prompt}{closing}\n{opening}assistant\n", ANSWER + closing
    prompt = prompt.rstrip(" ") if kind == "text" else prompt
    records = {
        "text": {"text": f"{prompt} {answer}"},
        "templated": {"text": prompt + answer},
        "chat": {"messages": [*asked, {"role": "assistant", "content": answer}]},
    }
    run = opened(words, [records.get(kind, {"source": prompt, "target": answer})] * 3, flag)
    row, theirs, own = data.eval_row(run.eval_rows, 0), exported(run), run.text.tokenizer
    if kind == "chat":
        expected = theirs.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    else:  # One that spells its BOS is to get no second.
        expected = theirs(prompt, add_special_tokens=not prompt.startswith("<s>"))["input_ids"]
    assert given_to_the_model(monkeypatch, prompt, chat=kind == "chat") == expected

    # Plain documents are parted by a BOS in any case, as in GPT-2's own training.
    start = int(kind == "text" and not own.bos_in_prompts)
    assert row.tokens[start : start + len(expected)].tolist() == expected
    rest = row.targets[start + len(expected) - 1 :][
        (row.segments == 1)[start + len(expected) - 1 :]
    ]
    assert (
        own.backend.decode(rest.tolist()).replace("▁", "").replace(" ", "").strip() == "greystone"
    )
    if kind.endswith(("pair", "chat")):
        assert row.weights.argmax() == len(expected) - 1
    assert rest.tolist().count(own.eos) == 1 or kind == "chat"


@pytest.mark.parametrize("legacy", [False, True])
def test_a_llamas_conversation_has_the_ids_of_transformers_before_any_export(legacy):
    messages = [{"role": role, "content": " the river"} for role in ("user", "assistant")]
    row = data.eval_row(opened(llama(legacy), [{"messages": messages}]).eval_rows, 0)
    expected = AutoTokenizer.from_pretrained("words").apply_chat_template(messages)["input_ids"]
    assert [*row.tokens, row.targets[-1]] == expected


def test_an_ordinary_piece_is_no_bos():
    run = opened(TOKENIZERS["qwen"](), [{"text": "the river"}])
    piece, _ = run.text.tokenizer.backend.token_to_id("<s>"), exported(run)
    assert data.eval_row(run.eval_rows, 0).tokens[0] == run.text.tokenizer.eos != piece
    for name in "config", "generation_config":
        assert json.loads(Path(f"model/{name}.json").read_text())["bos_token_id"] != piece


@pytest.mark.parametrize("text", ["<s>5</s> now 4", "was <s>5</s>", "<unk> said so", "a </s> b"])
def test_html_and_a_spelling_inside_a_text_stay_text(text):
    run = opened("bytes", [{"text": text}])
    assert run.text.tokenizer.backend.decode(run.text.train.read(0, 99)[0].tolist()) == text


def test_an_encoders_text_that_spells_its_ends_gets_each_once():
    Path("a.jsonl").write_text('{"text": "<s>river</s>"}')
    cfg = parse_args(["--preset", "bart_tiny", "--tokenizer", "bytes", "--control-tokens", "ids"])
    text = open_run(replace(cfg, data=("a.jsonl",), eval_data=("a.jsonl",))).text
    assert text.train.read(0, 99)[0].tolist() == [0, *text.tokenizer.backend.encode("river").ids, 2]
