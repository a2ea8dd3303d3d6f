"""Flags and mistakes."""

from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import train
from config import PRESETS, Config, parse_args
from helpers import SMALL, run_script
from plaintrain.runs import identity
from plaintrain.settings import NoiseConfig


def test_bart_base_has_the_noise_of_the_paper_and_the_recipe_of_the_manual():
    cfg = parse_args(["--preset", "bart_base"])
    assert cfg == PRESETS["bart_base"]
    assert (cfg.seq_len, cfg.epochs, cfg.rows_per_accelerator) == (256, 12, 80)
    assert (cfg.optim.name, cfg.optim.schedule, cfg.model.dropout) == ("adamw", "cosine", 0.1)
    assert cfg.noise == NoiseConfig(mask_rate=0.3, mean_span=3, permute_rate=1)
    assert cfg.wandb == "disabled"


def test_a_flag_replaces_what_it_makes_stale_in_the_preset():
    cfg = parse_args(
        ["--preset=bart_base", "--steps=0", "--tokenizer=bytes", "--optim.name=sgd_agc"]
    )
    assert (cfg.steps, cfg.epochs, cfg.model.vocab_size) == (0, None, 0)
    assert (cfg.optim.lr, cfg.optim.agc_clip, cfg.optim.agc_eps) == (0.03, 0.1, 1e-3)
    cfg = parse_args(["--preset=bart_tiny", "--optim.lr=0.5", "--optim.name=sgd_agc", "--epochs=2"])
    assert (cfg.optim.lr, cfg.optim.schedule, cfg.steps) == (0.5, "constant", None)


@pytest.mark.slow
def test_every_setting_is_a_flag_with_help(capsys):
    with pytest.raises(SystemExit) as stop:
        parse_args(["--help-all"])
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "Seeds the weights" in text
    for field in fields(Config):
        inner = fields(field.type) if is_dataclass(field.type) else []
        for name in [f"{field.name}.{part.name}" for part in inner] or [field.name]:
            assert identity.flag(name) in text or name in (
                "repeated",
                "init_is_stored",
                "own_flags",
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--preset bert", "no preset 'bert'; choose one of bart_tiny"),
        ("--steps 3 --epochs 2", "give only one"),
        ("--steps -1", "--steps is -1"),
        ("--batch-size 12", "does not divide over 8 devices.*--batch-size 16"),
        ("--seq-len 65", "past the model's 64 positions"),
        ("--model.heads 3", "does not divide --model.width"),
        ("--model.vocab-size 100", "tokenizer has 261 ids"),
        ("--noise.mask-rate 30", "between 0 and 1"),
        ("--optim.lr nan", "--optim.lr is nan"),
        ("--data nowhere", "found at nowhere"),
        ("--text-field body", "no field 'body'"),
        ("--init .", "has no config.json"),
        ("--out data.jsonl", "is a file"),
        ("--out data.jsonl/run", "Not a directory"),
        ("--out ftp://host/run", "ftp://host/run is neither a local path"),
        ("--out git+ssh://host/run", "is neither a local path"),
        ("--cache-dir s3://bucket/cache", "s3://bucket/cache is neither a local path"),
        ("--tokens 1e6 --steps 3", "give only one"),
        ("--accum 2", r"8 devices x 2 micro-batches.*--batch-size 16"),
        ("--mesh.fsdp 3", "does not divide the number of devices, 8; give 1 or 2 or 4 or 8"),
        ("--model.kv-heads 3", "--model.kv-heads 3 does not divide --model.heads 2"),
        ("--model.experts 4 --model.experts-per-token 5", "between 1 and 4"),
        ("--model.positions rope --model.heads 16", "an even head dimension"),
        ("--model.rope-factor 4", "needs a --model.rope-scaling"),
        ("--gradient-release --precision fp16", "with global clipping.*nor with fp16's loss scal"),
        ("--gradient-release --optim.clip-norm 0 --accum 2", "cannot work with --accum"),
        ("--gradient-release --optim.name sgd_agc --mesh.fsdp 2", "sgd_agc under FSDP"),
        ("--optim.accum 2", "needs --gradient-release and adamw"),
        ("--batch-size 1000000000000", "--batch-size is 1000000000000; it must be between"),
        ("--batch-size 1048576 --model.width 4096", "does not fit the memory"),
        (
            f"--seq-len {10**9} --model.positions rope --model.max-positions {10**9}",
            "larger than the memory",
        ),
        (f"--optim.warmup-steps {10**12}", "--optim.warmup-steps is 1000000000000"),
        (f"--model.width {10**400}", "--model.width is too large"),
        ("--model.decoder-layers 1000000000", "does not fit the memory"),
        ("--noise.mean-span 1e30", "--noise.mean-span is 1e"),
        (f"--tokenizer bpe:{10**12}", "at most 2,097,152"),
        ("--tokens 1e30", "lower --tokens"),
        ("--branch nowhere", "nowhere holds no run"),
        ("--check --plan h100:1", "give only one of --plan, --check"),
        ("--patience -1", "--patience is -1"),
        ("--model.freeze-image-encoder", "needs a model that has one"),
        ("--model.image-size 32 --model.image-depths 1", "for each of the 4 stages"),
        ("--model.image-size 768", "makes 577 tokens, too many"),
        ("--hosts.count 2", "give all of --hosts.coordinator"),
        ("--hosts.count 2 --hosts.index 2 --hosts.coordinator a:1", "between 0 and 1"),
        ("--hosts.count 2 --hosts.index 0 --hosts.coordinator a", "give ADDRESS:PORT"),
    ],
    ids=lambda text: text[:50],
)
def test_a_mistake_gets_one_message_and_starts_no_run(corpus_file, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        train.main([*SMALL, *flags.split()])
    assert not Path("runs").exists()


def test_a_folder_with_a_model_of_the_users_is_not_written_over(corpus_file):
    Path("mine/model").mkdir(parents=True)
    with pytest.raises(SystemExit, match="holds no run, but has model in it"):
        train.main([*SMALL, "--out", "mine"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"), [([], "--preset is missing"), ([*SMALL, "--stepz", 3], "--stepz")]
)
def test_the_script_fails_without_a_traceback(flags, message):
    done = run_script(*flags)
    assert done.returncode != 0 and message in done.stderr and "Traceback" not in done.stderr
