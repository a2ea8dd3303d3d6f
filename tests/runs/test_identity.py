"""A run knows its models by their weights and its loss by its code, and overwrites nothing."""

import json
import math
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import checkpoint
import convert
import generate
import train
from config import Config, UserError, parse_args
from examples import dpo
from helpers import (
    BYTES,
    FAMILIES,
    ONE_STAGE,
    ROOT,
    SMALL_GPT,
    assert_trees_close,
    metrics_of,
    random_params,
    run_gpt,
    run_script,
    snapshot,
    unpack,
)
from plaintrain import trees
from plaintrain.runs import models
from plaintrain.runs.provenance import hash_of_function
from plaintrain.runs.setup import open_run
from plaintrain.system import console, storage

pytestmark = pytest.mark.usefixtures("corpus_file")
GPT = replace(FAMILIES["gpt"], width=16, heads=2, mlp_width=32, decoder_layers=1)
FAST = "--optim.lr", 0.03, "--optim.warmup-steps", 0, "--no-keep-best"

# --- Models are known by their weights ---


@pytest.mark.parametrize(
    "net", [FAMILIES["moe"], replace(GPT, biases=False), ONE_STAGE], ids=["moe", "gpt", "florence"]
)
def test_an_export_has_the_digest_of_its_checkpoint_however_it_is_sharded(net, monkeypatch):
    params = random_params(net)
    sums = jax.jit(partial(jax.tree.map, checkpoint._checksum))(params)
    expected = convert.digest_of_checksums({k: int(v) for k, v in trees.by_path(sums).items()})
    convert.export(Path("whole"), params, net, BYTES)
    monkeypatch.setattr(convert, "_FILE_BYTES", 20_000)
    convert.export(Path("shards"), params, net, BYTES)
    params["embed"][[7, 8]] = params["embed"][[8, 7]]
    convert.export(Path("other"), params, net, BYTES)
    digests = [models.find(name).digest(Config()) for name in ("whole", "shards", "other")]
    assert digests[0] == digests[1] == expected != digests[2]


@pytest.mark.slow
def test_an_adapter_is_never_applied_to_other_weights_and_its_base_has_any_name():
    run_gpt("--steps", 2, "--keep-every", 2, *FAST, "--out", "base")
    lora = "--lora.rank", 2, *FAST, "--out", "lora"
    run_gpt("--init", "base", "--steps", 2, *lora)
    merged = generate.weights("lora")[0]
    assert_trees_close(generate.weights("lora/adapter")[0], merged, 1e-6)

    Path("base").rename("elsewhere")
    with pytest.raises(UserError, match=r"needs its base.*as base_model_name_or_path"):
        generate.weights("lora/adapter")
    with pytest.raises(UserError, match="--out lora --init BASE"):
        generate.weights("lora@2")
    Path("elsewhere").rename("base")

    run_gpt("--steps", 5, "--save-every", 1, *FAST, "--out", "base")
    with pytest.raises(UserError, match="has other weights"):
        generate.weights("lora/adapter")
    assert_trees_close(generate.weights("lora@2")[0], merged, 1e-6)
    with pytest.raises(UserError, match="name base@2 instead"):
        run_gpt("--init", "base", "--steps", 3, *lora)
    merged_digest = models.find("lora").digest(Config())
    run_gpt("--init", "base@2", "--steps", 3, *lora)
    assert models.checkpoint_having(Config(), "lora", merged_digest).step == 2
    shutil.rmtree("base")
    Path("lora").rename("moved")
    assert_trees_close(generate.weights("moved/adapter")[0], generate.weights("moved")[0], 1e-6)


def test_a_released_adapter_is_checked_by_the_record_of_its_run():
    adapter = unpack("931027e") / "lora-run/adapter"
    settings = json.loads((adapter / "adapter_config.json").read_text())

    assert_trees_close(generate.weights(str(adapter))[0], generate.weights("lora-run")[0], 1e-6)
    settings["base_model_name_or_path"] = "lora-run/model"
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="has other weights now"):
        generate.weights(str(adapter))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [(), ("--lora.rank", "2", "--init", "base")], ids=["full", "lora"]
)
def test_the_reference_of_a_branch_is_its_first_step_even_after_a_resume(flags):
    convert.export(Path("base"), random_params(GPT), GPT, BYTES)
    run_gpt("--steps", 2, *FAST, *flags, "--out", "sft")
    records = [{"prompt": f"q{n}", "chosen": "yes", "rejected": "no"} for n in range(40)]
    Path("prefs.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = "--branch sft --data prefs.jsonl --save-every 1 --optim.schedule constant --steps"

    def branch(steps, out):
        return dpo.run(parse_args([*command.split(), str(steps), "--out", out]))

    straight = branch(7, "straight")
    first = next(row for row in metrics_of("straight", "objective") if row["step"] == 3)
    assert first["objective"] == pytest.approx(math.log(2), abs=1e-5)
    branch(6, "resumed")
    shutil.rmtree("sft")
    assert_trees_close(branch(7, "resumed").params, straight.params, 0)


@pytest.mark.parametrize(
    ("out", "flags", "cause"),
    [
        ("mine", ["--init", "mine"], "holds a model"),
        ("base@20", [], "RUN@STEP"),
        ("base/model", [], "part of another run"),
        ("owner/name", ["--init", "owner/name"], "one of this run's inputs"),
        ("./texts", ["--data", "texts/"], "one of this run's inputs"),
    ],
)
def test_an_out_that_gives_a_name_two_meanings_is_an_error(out, flags, cause):
    convert.export(Path("mine"), random_params(GPT), GPT, BYTES)
    open_run(parse_args([*SMALL_GPT, "--out", "base"]))
    before = snapshot(".")
    with pytest.raises(UserError, match=cause):
        run_gpt(*flags, "--out", out)
    assert snapshot(".") == before


def test_a_stored_name_with_two_meanings_is_an_error_and_a_runs_logs_are_no_data():
    Path("texts").mkdir()
    Path("data.jsonl").rename("texts/data.jsonl")
    command = [*SMALL_GPT, "--data", "texts", "--out", "texts/run"]
    first = open_run(parse_args(command))
    Path("texts/run/predictions.jsonl").write_text('{"step": 1, "text": "a"}')
    assert open_run(parse_args(command)).fingerprints == first.fingerprints
    convert.export(Path("texts/run@3"), random_params(GPT), GPT, BYTES)
    with pytest.raises(UserError, match="both a folder and a step"):
        generate.load("texts/run@3")
    convert.export(Path("texts/run"), random_params(GPT), GPT, BYTES)
    with pytest.raises(UserError, match="both a run and another model"):
        generate.load("texts/run")


# --- Code ---

SCALE = 1.0


def scaled(x):
    return SCALE * x


def closure(value):
    return lambda batch, ours, _: {"objective": -value * scaled(ours.log_probs)}


class Weighted:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, batch, ours, _):
        return {"objective": -self.weight * ours.log_probs}


def test_the_hash_of_a_loss_covers_every_value_that_it_uses(monkeypatch):
    def losses():
        values = 1.0, -1.0, np.ones(2000), np.arange(2000) != 1000, {"a": [1]}, {"a": [2]}
        made = [make(value) for value in values for make in (closure, Weighted)]
        made += [partial(dpo.dpo, beta=value) for value in values]
        made += [closure(optax.linear_schedule(1, end, 64)) for end in (0, 0.5)]
        return [*made, jax.jit(closure(2.0)), jax.jit(closure(3.0)), lambda x: x, lambda x: -x]

    hashes = list(map(hash_of_function, losses()))
    assert hashes == list(map(hash_of_function, losses())) and len(set(hashes)) == len(hashes)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    assert hash_of_function(closure(1.0)) != hashes[0]


def test_a_lambda_has_the_same_hash_in_any_file():
    codes = [compile("lambda xs: [2 * x for x in xs]", name, "eval") for name in ("a.py", "b.py")]
    assert len({hash_of_function(eval(code)) for code in codes}) == 1


def test_the_hash_of_a_loss_follows_its_code_and_not_its_comments(monkeypatch):
    monkeypatch.syspath_prepend(".")
    bodies = "return helper(x)", '"Words."\n    return helper( x )  # more', "return -helper(x)"
    hashes = []
    for number, (body, factor) in enumerate([*((body, 2) for body in bodies), (bodies[0], 3)]):
        source = f"def helper(x):\n    return {factor} * x\ndef loss(x):\n    {body}\n"
        Path(f"loss_{number}.py").write_text(source)
        hashes.append(hash_of_function(__import__(f"loss_{number}").loss))
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


@pytest.mark.parametrize(
    "source",
    [
        "import mine.terms\ndef loss(x):\n    return mine.terms.f(x)",
        "def loss(x):\n    from mine.terms import f\n    return f(x)",
    ],
)
def test_the_hash_of_a_loss_follows_its_imports(source, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("mine").mkdir()
    hashes = set()
    for body in "x", "-x":
        Path("mine/terms.py").write_text(f"def f(x):\n    return {body}")
        namespace = {"__name__": "loss"}  # Our own module has this name too.
        exec(source, namespace)
        hashes.add(hash_of_function(namespace["loss"]))
        del sys.modules["mine"], sys.modules["mine.terms"]
    assert len(hashes) == 2


def test_a_released_run_of_edited_code_loads_by_no_name_under_other_code():
    unpack("3798c21")
    name = f"text-run@{checkpoint.saved_steps(Path('text-run/checkpoints'))[-1]}"
    path = Path("text-run/model/config.json")
    architecture = vars(generate.weights(name)[1])
    path.write_text(
        json.dumps(architecture | {"model_type": "plaintrain", "format": 1, "edited": True})
    )
    with pytest.raises(UserError, match="computes different logits"):
        generate.weights(name)


@pytest.mark.slow
def test_a_finished_run_is_not_the_result_of_another_loss(capsys):
    cfg = parse_args([*SMALL_GPT, "--steps", "1"])
    outs = [train.train(cfg, loss=closure(value)).outcome.out for value in (1.0, -1.0, 1.0)]
    assert outs[0] == outs[2] != outs[1]
    objective = metrics_of(outs[0], "eval_objective")[-1]["eval_objective"]
    assert capsys.readouterr().out.endswith(f"(step 1, validation objective {objective:.4f})\n")
    before = snapshot(outs[0])
    with pytest.raises(UserError, match="its loss has other code"):
        train.train(replace(cfg, out=str(outs[0])), loss=closure(2.0))
    assert snapshot(outs[0]) == before


@pytest.mark.slow
def test_an_edit_of_the_token_loss_does_not_resume_a_run_but_may_branch(edited):
    run_gpt("--steps", 1, "--out", "run")
    fork = edited(
        "--- model.py\n-    return cross_entropy(logits_V, target)\n"
        "+    return cross_entropy(logits_V, target) + 1e-4 * jax.nn.logsumexp(logits_V) ** 2\n",
        checked=False,
    )
    with pytest.raises(SystemExit, match="a different loss"):
        fork.train.main([*SMALL_GPT, "--steps", "1", "--out", "run"])
    for steps in "2", "3":
        fork.train.main(["--branch", "run", "--steps", steps, "--out", "branch"])
    assert metrics_of("branch", "loss")[-1]["step"] == 3


@pytest.mark.slow
def test_untracked_files_are_recorded_by_name_and_hash_only():
    shutil.copytree(ROOT / "plaintrain", "clone/plaintrain")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, "clone")
    git = "git -c user.name=a -c user.email=a@example.com"
    subprocess.run(
        f"git init -q && git add . && {git} commit -qm a", shell=True, cwd="clone", check=True
    )
    Path("clone/optim.py").write_text(Path("clone/optim.py").read_text() + "EDITED = 1\n")
    Path("clone/my_keys.py").write_text("KEY = 'MADE-UP-1'\n")
    hashes = []
    for number in 2, 3:
        script = f"import my_keys, train\nKEY = 'MADE-UP-{number}'\ntrain.main()\n"
        Path("clone/launch.py").write_text(script)
        command = sys.executable, "-B", "clone/launch.py"
        done = run_script(*SMALL_GPT, "--steps", 0, "--out", "run", command=command, devices=1)
        assert "only the name and hash of 2 untracked files" in done.stdout, done.stderr
        launch = json.loads(Path("run/starts.jsonl").read_text().splitlines()[-1])
        hashes.append(launch["code"])
    assert list(launch["untracked"]) == ["launch.py", "my_keys.py"] and hashes[0] != hashes[1]
    assert "+EDITED = 1" in Path(f"run/code/{hashes[1]}.diff").read_text()
    assert not any(b"MADE-UP" in content for content in snapshot("run").values())


def test_a_recorded_command_has_no_password():
    command = 'a.py --api-key S"S --hf_token=S --data https://u:S@h/a?sig=S&b=S'
    kept = ["--tokens", "9", "--tokenizer", "hf://datasets/a/b@main", "part-?.txt"]
    cleaned = ["a.py", "--api-key", "", "--hf_token=", "--data", "https://h/a", *kept]
    assert console.without_secrets({"a": [*command.split(), *kept]}) == {"a": cleaned}


# --- Nothing is lost ---


@pytest.mark.slow
def test_a_fine_tune_is_known_by_its_bases_weights_and_outlives_them():
    run_gpt("--steps", 2, "--save-every", 1, *FAST, "--out", "base")
    run_gpt("--init", "base@1", "--steps", 1, "--out", "early")
    with pytest.raises(UserError, match="name base@1 instead"):
        run_gpt("--init", "base", "--steps", 1, "--out", "early")
    run_gpt("--init", "base", "--steps", 1, "--out", "late")
    run_gpt("--steps", 5, "--save-every", 1, *FAST, "--out", "base")
    with pytest.raises(UserError, match="give only --out late"):
        run_gpt("--init", "base", "--steps", 2, "--out", "late")
    assert train.train(parse_args(["--out", "late", "--steps", "2"])).step == 2


@pytest.mark.slow
def test_kept_checkpoints_stay_and_a_branch_shows_only_its_own_batches(capsys):
    run_gpt("--steps", 1, "--out", "run")
    run_gpt("--steps", 2, "--keep-every", 2, "--out", "run")
    Path("run/starts.jsonl").unlink()
    run_gpt("--steps", 5, "--save-every", 1, "--no-keep-best", "--out", "run")
    assert checkpoint.saved_steps(Path("run/checkpoints")) == [2, 4, 5]

    train.main("--branch run@2 --seed 1 --steps 3 --out branch".split())  # noqa: SIM905
    train.main(["--branch", "./run@2", "--out", "branch"])
    with pytest.raises(SystemExit, match="holds a different run: --branch"):
        train.main(["--branch", "run@4", "--out", "branch"])
    for flags in ["--out", "branch"], ["--branch", "run@2", "--seed", "2"]:
        with pytest.raises(
            SystemExit, match=r"steps, 3 to \d. Earlier steps were those of .*run@2"
        ):
            train.main([*flags, "--show-batch", "2"])
    capsys.readouterr()
    train.main(["--out", "branch", "--show-batch", "3"])
    assert "may not have trained on it" not in capsys.readouterr().out


def test_generate_replaces_only_a_file_that_it_wrote():
    convert.export(Path("model"), random_params(GPT), GPT, BYTES)
    Path("prompts.txt").write_text("a\n")
    command = ["model", "--prompts", "prompts.txt", "--max-new-tokens", "2", "--out"]
    for _ in range(2):
        generate.main([*command, "answers.jsonl"])
    Path("answers.jsonl").write_text(Path("answers.jsonl").read_text().replace("a", "b"))
    before = snapshot(".")
    for name in "data.jsonl", "answers.jsonl":
        with pytest.raises(SystemExit, match="did not write it"):
            generate.main([*command, name])
    assert snapshot(".") == before


def test_two_writers_of_one_file_do_not_mix():
    path = Path("out/same.jsonl")
    with storage.writing(path) as file:
        file.write(b"first")
        file.flush()
        (other := threading.Thread(target=storage.write, args=(path, b"the second one"))).start()
        other.join()
    assert snapshot("out") == {path: b"first"}


def record_a_launch(cfg, **_):
    open_run(cfg)


def test_a_config_file_holds_a_programs_own_flags():
    Path("a.toml").write_text('preset = "gpt_tiny"\nbeta = 0.3\nmax-kl = 2\nteacher = "a"')
    calls = []
    own = {"beta": 0.1, "max_kl": 1, "teacher": None}
    for more in [], ["--beta", "0.5"]:
        train.main(["--config", "a.toml", *more], lambda cfg, **values: calls.append(values), **own)
    assert calls == [{"beta": beta, "max_kl": 2, "teacher": "a"} for beta in (0.3, 0.5)]
    train.main([*SMALL_GPT, "--beta", "0.7", "--out", "run"], record_a_launch, **own)
    train.main(["--branch", "run"], lambda cfg, **values: calls.append(values), **own)
    assert calls[-1] == own | {"beta": 0.7}
    with pytest.raises(SystemExit, match="--beta, which is not a flag"):
        train.main(["--config", "a.toml"])
