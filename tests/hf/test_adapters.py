"""peft's adapters as --init, a head of its own, and LoRA on a token that the base never said."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import convert
import generate
import model
import train
from config import UserError, parse_args
from helpers import FAMILIES, decoder_batch, random_params
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.runs import folders
from plaintrain.runs.setup import open_run

IDS = [0, 9, 7, 2, 100, 7, 3]
WORDS = load_tokenizer("bytes", for_decoder=True)
NETS = FAMILIES | {"tied": replace(FAMILIES["llama"], tie_embeddings=True)}


def base(family="llama"):
    convert.export(Path("base"), random_params(NETS[family]), NETS[family], WORDS)
    return AutoModelForCausalLM.from_pretrained("base")


def adapt(family="llama", **settings):
    torch.manual_seed(0)
    theirs = peft.get_peft_model(base(family), peft.LoraConfig(r=2, lora_alpha=5, **settings))
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, theirs.parameters()):
            weight.add_(0.2 * torch.randn_like(weight))
    theirs.save_pretrained("adapter")
    return theirs.eval()


def assert_same_logits(name, theirs):
    cfg = convert.load_config(folder := convert.find_model(name))
    ours = model.logits(convert.load_params(folder, cfg), cfg, decoder_batch([[IDS]], 6))
    np.testing.assert_allclose(ours, theirs(torch.tensor([IDS[:-1]])).logits.detach(), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 9}},
        ),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("tied", {"modules_to_save": ["lm_head", "norm"]}),
        ("tied", {"trainable_token_indices": [7, 2]}),
        ("gpt", {"target_modules": "all-linear", "bias": "all"}),
    ],
)
def test_an_adapter_gives_the_logits_of_peft_alone_and_beside_its_base(family, settings):
    theirs = adapt(family, **settings)
    assert_same_logits("adapter", theirs)
    shutil.copytree("base", "adapter", dirs_exist_ok=True)
    shutil.rmtree("base")
    assert_same_logits("adapter", theirs)


def test_an_adapter_that_is_no_plain_sum_or_lacks_its_base_is_refused():
    adapt(use_dora=True)
    with pytest.raises(UserError, match="use_dora = True"):
        generate.load("adapter")
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": "./gone"})
    )
    with pytest.raises(UserError, match="needs its base"):
        generate.load("adapter")


FINETUNE = "--preset finetune --steps 2 --optim.lr 0.03 --optim.warmup-steps 0"
FINETUNE += " --seq-len 64 --no-jax-smi --predictions 0 --data data.jsonl --out run --batch-size 8"
FINETUNE += " --lora.rank 3"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lora_on_top_of_an_adapter_exports_one_that_has_both(corpus_file):
    adapt(target_modules=["q_proj", "lm_head"])
    train.main([*FINETUNE.split(), "--init", "adapter", "--lora.alpha", "7"])
    assert_same_logits("run", peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"))


def test_a_trained_head_in_a_config_that_says_tied_stays_its_own():
    base()
    path = Path("base/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    assert not convert.load_config(Path("base")).tie_embeddings
    assert_same_logits("base", AutoModelForCausalLM.from_pretrained("base"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "tied"])
def test_lora_learns_to_stop_at_a_token_whose_row_is_that_of_others(family):
    words = load_tokenizer("bytes", for_decoder=True)
    words.backend.add_special_tokens(["<|a|>", "<|b|>", "<|end|>"])
    source = (
        "{% for m in messages %}{{ m.content }}{{ '<|end|>' if loop.index0 else ':' }}{% endfor %}"
    )
    net = replace(NETS[family], vocab_size=words.vocab_size)
    params = random_params(net)
    model.head(params)[-3:] = 0.01
    convert.export(Path("base"), params, net, replace(words, chat_template=source))
    Path("data.jsonl").write_text(
        "".join(f'{{"instruction": "Item {n}", "output": "ok"}}\n' for n in range(20))
    )
    train.main(f"{FINETUNE} --init base --steps 60 --eval-every 60 --save-every 0".split())
    assert folders.read_record(Path("run")).config.model.lora_tokens == (words.vocab_size - 1,)

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    assert_same_logits("run", adapted)
    prompt = AutoTokenizer.from_pretrained("run/adapter")(
        "Item 3:", add_special_tokens=False, return_tensors="pt"
    )
    new = AutoModelForCausalLM.from_pretrained("run/model").generate(**prompt, max_new_tokens=9)
    assert words.backend.decode(new[0].tolist(), False) == "Item 3:ok<|end|>"
    for name in "run", "run/adapter":
        assert generate.complete(generate.load(name), ["Item 3"], chat=True) == ["ok"]
    train.main(["--branch", "run", "--steps", "61", "--out", "branch"])


@pytest.mark.slow
def test_a_flag_that_repeats_the_presets_value_overrules_init(corpus_file):
    net = replace(NETS["llama"], rope_base=500.0)
    convert.export(Path("base"), random_params(net), net, WORDS)
    command = (
        "--preset llama_tiny --init base --data data.jsonl --steps 1 --no-jax-smi --predictions 0"
    )
    plain, given = (
        open_run(parse_args((command + more).split())) for more in ("", " --model.rope_base=1e4")
    )
    assert (plain.cfg.model.rope_base, given.cfg.model.rope_base) == (500, 1e4)
    train.main([*command.split(), "--model.rope-base", "10000"])
    assert open_run(parse_args(["--out", str(given.out)])).cfg.model.rope_base == 1e4
    with pytest.raises(UserError, match=r"--model\.width is 64, but --init brings 32"):
        open_run(parse_args([*command.split(), "--model.width", "64"]))
