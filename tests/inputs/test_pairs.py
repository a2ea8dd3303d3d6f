"""Fine-tuning on sources and targets."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import convert
import data
import model
import train
import utils
from config import UserError, parse_args
from helpers import BYTES, FAMILIES, SMALL, SMALL_GPT, metrics_of, prose, random_params
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.runs.setup import open_run


def write_pairs(path, pairs, fields=("source", "target")):
    lines = (json.dumps(dict(zip(fields, pair, strict=True))) + "\n" for pair in pairs)
    Path(path).write_text("".join(lines))


def opened(*flags, base=SMALL):
    return open_run(parse_args([*base, *map(str, flags)]), utils.make_mesh())


def texts(run, part):
    decode = run.text.tokenizer.backend.decode
    return [tuple(map(decode, part.read(n))) for n in range(len(part))]


PAIRS = [(text, text.split()[1].upper()) for text in prose(21, (1, 1))]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bart", "gpt"])
def test_the_loss_is_that_of_transformers_on_the_targets_alone(family):
    cfg, decoder = FAMILIES[family], family == "gpt"
    convert.export(
        Path("start"), random_params(cfg), cfg, load_tokenizer("bytes", for_decoder=decoder)
    )
    write_pairs("data.jsonl", PAIRS)
    flags = "--preset finetune --init start --data data.jsonl --eval-data data.jsonl --seq-len 64"
    train.main(
        [*flags.split(), "--steps", "0", "--predictions", "0", "--no-jax-smi", "--out", "run"]
    )

    theirs = (AutoModelForCausalLM if decoder else AutoModelForSeq2SeqLM).from_pretrained("start")
    tokenizer, losses, counts = AutoTokenizer.from_pretrained("start"), [], []
    for source, target in PAIRS:
        ids, labels = tokenizer([source, target]).input_ids
        if decoder:
            answer = [*labels[1:], tokenizer.eos_token_id]
            ids, labels = ids + answer, [-100] * len(ids) + answer
        losses.append(theirs.eval()(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item())
        counts.append(sum(label >= 0 for label in labels))
    expected = np.average(losses, weights=counts)
    assert metrics_of("run")[0]["eval_loss"] == pytest.approx(expected, abs=1e-5)


LENGTHS = [("abc", "de"), ("abcdefghij", "k"), ("a", "bcdefghijk"), ("abcdefghij", "klmnopqrst")]


def spelled(ids):
    return BYTES.backend.decode(ids.tolist(), skip_special_tokens=False)


def test_an_encoder_decoder_truncates_each_side_and_keeps_its_eos():
    write_pairs("data.jsonl", LENGTHS)
    run = opened("--seq-len", 8, "--eval-data", "data.jsonl")
    assert "Truncated to --seq-len 8: 3 of 4 training and 3 of 4 validation examples." in run.notes
    row = data.eval_row(run.eval_rows, 3)
    assert (spelled(row.source.tokens), spelled(row.targets)) == ("<s>abcdef</s>", "<s>klmnop</s>")


def test_a_decoder_keeps_the_end_of_a_source_and_the_start_of_a_target():
    write_pairs("data.jsonl", LENGTHS)
    run = opened("--seq-len", 8, "--eval-data", "data.jsonl", base=SMALL_GPT)
    assert "3 of 4 training" in run.notes[-1]
    rows = [data.eval_row(run.eval_rows, n) for n in range(4)]
    assert [
        (spelled(r.tokens[r.segments > 0]), spelled(r.targets[r.weights > 0])) for r in rows
    ] == [
        ("<s>abcde", "de</s>"),
        ("<s>efghijk", "k</s>"),
        ("<s>abcdefg", "bcdefgh"),
        ("<s>ghijklm", "klmn"),
    ]


def test_the_split_keeps_a_sources_targets_together_whatever_the_seed():
    write_pairs("data.jsonl", [(source, str(n)) for n in range(3) for source, _ in PAIRS])
    run, other = opened("--eval-fraction", 0.2), opened("--eval-fraction", 0.2, "--seed", 1)
    trained, held_out = texts(run, run.text.train), texts(run, run.text.held_out)
    assert 3 <= len(held_out) <= 24 and len({*trained, *held_out}) == 63
    assert not dict(trained).keys() & dict(held_out).keys()
    assert texts(other, other.text.held_out) == held_out


def test_other_fields_and_parquet_give_the_same_pairs_and_empty_ones_are_counted(capsys):
    pairs = [("", "a"), *PAIRS, ("b", None)]
    columns = dict(zip(("text", "summary"), zip(*pairs, strict=True), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), "news.parquet")
    flags = ("--source-field", "text", "--target-field", "summary")
    run = opened("--data", "news.parquet", "--eval-data", "news.parquet", *flags)
    assert texts(run, run.text.train) == PAIRS
    assert "skipped 2 records whose 'text' or 'summary' is empty" in capsys.readouterr().out


def test_text_with_a_source_beside_it_stays_text():
    write_pairs("data.jsonl", [(*pair, "x") for pair in PAIRS], ("text", "source", "target"))
    text = opened().text
    assert text.train.documents + text.held_out.documents == 21


def test_markup_tokens_are_read_as_such_and_control_tokens_as_text():
    backend = tokenizers.Tokenizer.from_str(BYTES.backend.to_str())
    backend.add_special_tokens(["<loc_7>"])
    backend.save("tokenizer.json")
    write_pairs("data.jsonl", [("</s><mask>", "a<loc_7>")])
    run = opened("--tokenizer", "tokenizer.json", "--eval-data", "data.jsonl")
    source, target = run.text.train.read(0)
    assert len(source) == 12 and target[2:-1] == [backend.token_to_id("<loc_7>")]


@pytest.mark.parametrize(
    ("second", "flags", "message"),
    [
        ({"source": "b"}, (), "line 2: there is no field 'target', only .'source'."),
        ({"source": "b", "target": ["c"]}, (), "line 2: 'target' holds list.*--target-field"),
        ({"source": "a", "target": "c"}, (), "only one prompt"),
        ({"source": "b", "target": "c"}, ("--eval-data", "z.txt"), "give one kind"),
        ({"source": "b", "target": "c"}, ("--data", "data.jsonl", "z.txt"), "z.txt is plain text"),
        ({"source": "b", "target": "c"}, ("--data", "z.txt", "--source-field", "q"), "plain text"),
    ],
)
def test_a_mistake_in_the_pairs_is_named(second, flags, message):
    Path("data.jsonl").write_text('{"source": "a", "target": "b"}\n' + json.dumps(second))
    Path("z.txt").write_text("Some text.")
    with pytest.raises(UserError, match=message):
        opened(*flags)


@pytest.mark.slow
@pytest.mark.parametrize(("base", "swapped"), [(SMALL, False), (SMALL, True), (SMALL_GPT, False)])
def test_packed_rows_are_full_and_have_each_example_once_with_its_own_loss(base, swapped):
    pairs = [(text[: 3 + n % 30], str(n)) for n, text in enumerate(prose(120))] + [("a" * 60, "b")]
    write_pairs("data.jsonl", [pair[::-1] for pair in pairs] if swapped else pairs)
    flags = "--eval-data", "data.jsonl", "--seq-len", 64
    singly, packed = (opened(*flags, *more, base=base) for more in ([], ["--pack"]))
    assert "--pack" in " ".join(singly.notes) and "--pack" not in " ".join(packed.notes)
    params, batches, losses = random_params(packed.cfg.model), [], []
    for run in singly, packed:
        batches.append(batch := data.train_batch(run.train_rows, run.train_rows.count, 0, 0))
        logits = jax.jit(model.logits, static_argnums=1)(params, run.cfg.model, batch)
        each = batch.weights * optax.softmax_cross_entropy_with_integer_labels(
            logits, batch.targets
        )
        sums = [np.bincount(*row)[1:] for row in zip(batch.segments, np.asarray(each), strict=True)]
        losses.append(np.sort(np.concatenate(sums)))
    assert len(losses[1]) == len(pairs)
    np.testing.assert_allclose(*losses, rtol=1e-5)
    longer, shorter = (batches[1].source or batches[1], batches[1])[:: -1 if swapped else 1]
    assert (longer.segments > 0).mean() > 0.9
    assert base is SMALL_GPT or shorter.tokens.shape[1] == 16
