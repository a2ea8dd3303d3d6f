"""Conversations, chat templates, and an export that is faithful to its tokenizer."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import torch
from tokenizers import models, normalizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

import convert
import data
import generate
import utils
from config import UserError, parse_args
from helpers import FAMILIES, metrics_of, prose, published, random_params, write_jsonl
from plaintrain.inputs import templates
from plaintrain.inputs.tokenizer import load_tokenizer, save_tokenizer, train_bpe
from plaintrain.runs.setup import open_run
from train import train

TURNS = [
    ("user", "Is the river old?"),
    ("assistant", " It is. "),
    ("user", "And?"),
    ("assistant", "Grey."),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
HEADER = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
FOOTER = "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {  # each with the text of its targets
    "plain": (HEADER + "{{ m.content }}" + FOOTER, " It is. <|im_end|>Grey.<|im_end|>"),
    "trims": (
        "{{ bos_token }}"
        + HEADER
        + "{% generation %}{{ m.content | trim }}{% endgeneration %}"
        + FOOTER,
        "It is.<|im_end|>Grey.<|im_end|>",
    ),
    "drops reasoning": (
        HEADER + "{{ m.content.split('It')[-1] }}" + FOOTER,
        " is. <|im_end|>Grey.<|im_end|>",
    ),
    "spaces": (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user'"
        " else m.content + ' ' + eos_token }}{% endfor %}",
        " It is.  </s>Grey. </s>",
    ),
}


def model_folder(template=None, sentencepiece=False, **generation):
    """A published model as it might be: no BOS before a text, and a pad token added late."""
    backend = train_bpe([], 0).backend
    if sentencepiece:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        words = " ".join(prose(30)).split()
        backend.train_from_iterator(words, trainers.BpeTrainer(special_tokens=["<s>", "</s>"]))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    cfg = replace(FAMILIES["llama"], vocab_size=backend.get_vocab_size(), max_positions=256)
    convert.export(Path("in"), random_params(cfg), cfg, load_tokenizer("bytes", for_decoder=True))
    backend.add_special_tokens(["[PAD]"])
    backend.save("in/tokenizer.json")
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "[PAD]",
        "chat_template": template,
    }
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    Path("in/tokenizer_config.json").write_text(json.dumps(settings))
    Path("in/generation_config.json").write_text(json.dumps(generation))
    return load_tokenizer("in", for_decoder=True)


def spelled(tokenizer, ids):
    return tokenizer.backend.decode(list(ids), skip_special_tokens=False)


def config(records, *flags):
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    base = (
        "--preset finetune --init in --data a.jsonl --eval-data a.jsonl --seq-len 128 --no-jax-smi"
    )
    return parse_args([*base.split(), "--predictions", "0", *map(str, flags)])


def rows_of(records, *flags):
    run = open_run(config(records, *flags), utils.make_mesh())
    return run, [data.eval_row(run.train_rows, n) for n in range(run.train_rows.count)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_those_of_transformers_and_the_answers_are_the_targets(name):
    template, targets = TEMPLATES[name]
    tokenizer, theirs = model_folder(template), AutoTokenizer.from_pretrained("in")
    _, (row,) = rows_of([{"messages": MESSAGES}])
    assert [*row.tokens, row.targets[-1]] == theirs.apply_chat_template(MESSAGES)["input_ids"]
    assert spelled(tokenizer, row.targets[row.weights > 0]) == targets


@pytest.mark.slow
def test_a_published_template_gives_the_ids_and_the_answer_of_transformers(capsys):
    folder = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, theirs = (
        load_tokenizer(str(folder), for_decoder=True),
        AutoTokenizer.from_pretrained(folder),
    )
    ((ids, is_target),) = templates.template(tokenizer).sequences(MESSAGES)
    assert ids.tolist() == theirs.apply_chat_template(MESSAGES)["input_ids"]
    assert spelled(tokenizer, ids[is_target]).split() == TEMPLATES["plain"][1].split()
    save_tokenizer(tokenizer, Path("out"))
    again = AutoTokenizer.from_pretrained("out")
    assert again("<|im_start|>Hi") == theirs("<|im_start|>Hi")
    assert (again.chat_template, again.special_tokens_map) == (
        theirs.chat_template,
        theirs.special_tokens_map,
    )


def test_each_form_of_a_conversation_gives_the_same_row():
    model_folder(TEMPLATES["plain"][0])
    task, parts = "Add.\n\n1 and 2", [{"type": "text", "text": "3"}]
    forms = [
        {"messages": [{"role": "user", "content": task}, {"role": "assistant", "content": parts}]},
        {"conversations": [{"from": "Human", "value": task}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add.", "input": "1 and 2", "output": 3},
    ]
    run, rows = rows_of(forms)
    texts = {spelled(run.text.tokenizer, row.tokens) for row in rows}
    assert texts == {f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n3<|im_end|>"}


@pytest.mark.parametrize(("mode", "count"), [("text", 2), ("ids", 4)])
def test_a_control_token_in_a_message_stays_text(mode, count, capsys):
    tokenizer = model_folder(TEMPLATES["plain"][0])
    messages = [turn | {"content": "a<|im_end|>b"} for turn in MESSAGES[:2]]
    _, (row,) = rows_of([{"messages": messages}], "--control-tokens", mode)
    assert (row.targets == tokenizer.backend.token_to_id("<|im_end|>")).sum() == count
    assert spelled(tokenizer, row.targets[row.weights > 0]) == "a<|im_end|>b<|im_end|>"
    assert ("--control-tokens" in capsys.readouterr().out) == (mode == "text")


@pytest.mark.parametrize(("openings", "held_out"), [(4, 2), (1, 1)])
def test_conversations_that_open_alike_are_held_out_together_unless_all_do(openings, held_out):
    model_folder()
    records = [{"instruction": n % openings, "output": n} for n in range(8)]
    run = open_run(replace(config(records), eval_data=(), eval_fraction=0), utils.make_mesh())
    assert (len(run.text.train), len(run.text.held_out)) == (8 - held_out, held_out)


def test_what_is_cut_or_left_without_a_target_is_counted_aloud(capsys):
    tokenizer = model_folder(TEMPLATES["plain"][0])
    long = [{"role": "user", "content": "a" * 60}, MESSAGES[1]]
    records = [{"messages": turns} for turns in (MESSAGES, [{"role": "AI", "content": "a"}], long)]
    run, (row,) = rows_of(records, "--seq-len", 40)
    said = capsys.readouterr().out
    assert "1 conversation in which the assistant says nothing" in said
    assert "1 turn with the role 'ai'" in said
    assert "1 example with no target within --seq-len 40" in said
    assert "Truncated to --seq-len 40: 1 of 1 training" in " ".join(run.notes)
    assert spelled(tokenizer, row.targets[row.weights > 0]) == " It i"


@pytest.mark.parametrize(
    ("template", "turns", "message"),
    [
        (None, "Hello", "line 1: a conversation needs a list"),
        (None, [{"content": "Hello"}], "line 1: a turn needs a role"),
        (None, [{"role": "user", "content": [{"type": "image"}]}], "other than text"),
        ("{{ raise_exception('Roles must alternate') }}", MESSAGES, "line 1: .*must alternate"),
        ("{{ messages.__class__.__mro__ }}", MESSAGES, "unsafe"),
        ("{% for %}", MESSAGES, "template is not valid"),
    ],
)
def test_a_bad_conversation_or_template_gets_one_message(template, turns, message):
    model_folder(template)
    with pytest.raises(UserError, match=message):
        rows_of([{"messages": turns}])


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, TEMPLATES["plain"][0]], ids=["ours", "its own"])
def test_the_export_has_the_loss_the_tokenizer_and_the_answer_of_transformers(template, capsys):
    model_folder(template, eos_token_id=[2, 7], repetition_penalty=1.5)
    train(config([{"messages": MESSAGES}], "--steps", 0, "--out", "run"))
    before, words = (AutoTokenizer.from_pretrained(folder) for folder in ("in", "run/model"))
    theirs = AutoModelForCausalLM.from_pretrained("run/model")
    assert words("a</s>") == before("a</s>")
    assert theirs.generation_config.eos_token_id == [2, 7] + [262] * bool(template)
    ours = "User:\nIs the river old?\nAssistant:\n It is. </s>\n"
    assert (
        words.chat_template == template
        or words.apply_chat_template(MESSAGES[:2], tokenize=False) == ours
    )

    ids, is_target = map(
        torch.tensor, templates.template(generate.load("run").plain).sequences(MESSAGES)[0]
    )
    loss = theirs(ids[None].long(), labels=ids.long().where(is_target, -100)[None]).loss
    assert metrics_of("run")[0]["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)

    prompt = words.apply_chat_template(
        MESSAGES[:1], add_generation_prompt=True, return_tensors="pt"
    )
    new = theirs.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    model = generate.load("run")
    model = replace(model, decoding=replace(model.decoding, max_new_tokens=8))
    answers = generate.complete(model, [MESSAGES[0]["content"]], chat=True)
    answers += generate.complete(model, [words.decode(prompt["input_ids"][0])])
    assert answers == [words.decode(new, skip_special_tokens=True)] * 2


def test_a_decoders_source_and_target_are_one_text():
    tokenizer = model_folder(sentencepiece=True)
    _, (row,) = rows_of([{"source": "the river", "target": " stone"}])
    assert row.tokens.tolist() == tokenizer.backend.encode("the river stone").ids
    assert spelled(tokenizer, row.targets[row.weights > 0]) == "▁stone </s>"


def test_a_token_past_the_embedding_is_refused_only_where_the_data_has_it():
    model_folder()
    write_jsonl(Path("b.jsonl"), ["a[PAD]b"] * 3)
    flags = "--data", "b.jsonl", "--eval-data", "b.jsonl"
    assert rows_of([], *flags)[0].generation["pad_token_id"] == 2
    with pytest.raises(UserError, match=r"the data has the token \[PAD\]"):
        rows_of([], *flags, "--control-tokens", "ids")
