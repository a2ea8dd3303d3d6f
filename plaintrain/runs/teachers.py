"""Find and check the frozen model of a custom loss, such as a teacher or DPO's reference."""

from dataclasses import replace

import utils
from config import PRESETS
from plaintrain.inputs.tokenizer import load_tokenizer, missing_tokenizer
from plaintrain.nn import lora, parallel
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.runs import migrations, origins, sizes
from plaintrain.runs.run import Run
from plaintrain.settings import Config, UserError

# The run's fingerprint of a frozen model that is the checkpoint which the run branched from.
BRANCH_POINT = "branch point"


def find(run: Run) -> Run:
    """Add the frozen model to a run. If the run has no origin, a teacher brings the tokenizer."""
    cfg = run.cfg
    origin = run.origin
    frozen = run.custom_loss.frozen if run.custom_loss else False
    if not frozen:
        return run
    if frozen is True and cfg.branch and not migrations.has_parents_reference(run.out, run.record):
        return replace(run, fingerprints=run.fingerprints | {"frozen": BRANCH_POINT})
    name = frozen if isinstance(frozen, str) else origin and origin.init
    if not name:  # The run starts from random weights, and the seed gives them again.
        return replace(run, fingerprints=run.fingerprints | {"frozen": "seed"})

    if origin and origin.weights and name in (cfg.init, origin.init):
        teacher = origin
    else:
        recorded = run.record.fingerprints if run.record else {}
        digest = recorded.get("frozen", recorded.get("init"))
        as_init = replace(cfg, init=name, model=lora.base(cfg.model))
        teacher = origins.of_init(as_init, run.out, digest, role="the frozen model")
    preset = PRESETS.get(cfg.preset, Config())
    is_default = cfg.tokenizer.startswith("bpe") or cfg.tokenizer == preset.tokenizer
    if is_default and not (origin or teacher.tokenizer or run.record):
        raise missing_tokenizer(name, teacher.folder)
    if is_default and teacher.tokenizer and not origin:
        model = replace(cfg.model, vocab_size=teacher.model.vocab_size)
        cfg = replace(cfg, tokenizer=teacher.tokenizer, model=model)
    fingerprints = run.fingerprints | {"frozen": str(teacher.digest)}
    return replace(run, cfg=cfg, teacher=teacher, fingerprints=fingerprints)


def with_architecture(run: Run, loss: CustomLoss) -> CustomLoss:
    """Give `loss` its frozen model's architecture. LoRA's own base needs none, and no copy."""
    cfg = run.cfg
    teacher = run.teacher
    is_initial = run.fingerprints.get("frozen") == run.fingerprints.get("init", "seed")
    if not loss.frozen or (cfg.model.lora_rank and is_initial):
        return loss
    if loss.frozen is True or not teacher:
        return replace(loss, frozen_cfg=lora.base(cfg.model))

    frozen_cfg = lora.base(teacher.model)
    parallel.check(frozen_cfg, utils.tensor_size(run.mesh))
    ours = theirs = run.text.tokenizer
    if teacher.tokenizer:
        theirs = load_tokenizer(teacher.tokenizer, for_decoder=ours.for_decoder)
    kinds = {(not m.encoder_layers, m.image_size, m.vision_codes) for m in (frozen_cfg, cfg.model)}
    if len(kinds) > 1 or theirs.backend.get_vocab() != ours.backend.get_vocab():
        raise UserError(f"{loss.frozen} is of another kind than the run, or has another tokenizer.")
    has_own_sequences = run.text.own_rows or run.text.collator
    is_short = not has_own_sequences and frozen_cfg.max_positions < cfg.seq_len
    if is_short or frozen_cfg.vocab_size < sizes.vocab_size(cfg, run.text):
        raise UserError(f"{loss.frozen} has too few ids or positions for these sequences.")
    return replace(loss, frozen_cfg=frozen_cfg)
