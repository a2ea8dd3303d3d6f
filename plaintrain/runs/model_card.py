"""Write the README.md of an exported model. People upload it, so it has no path or user name."""

import getpass
import json
import re
from contextlib import suppress
from glob import has_magic
from pathlib import Path

from plaintrain.hf import hub
from plaintrain.nn import lora
from plaintrain.runs import summary
from plaintrain.runs.run import Run
from plaintrain.system.console import as_markdown, without_secrets

_TRANSFORMERS = """\
from transformers import {kind}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("MODEL")
model = {kind}.from_pretrained("MODEL")
inputs = tokenizer("Your text", return_tensors="pt", truncation=True)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0], skip_special_tokens=True))"""
_PLAINTRAIN = """\
from plaintrain import generate

print(generate.complete(generate.load("MODEL"), {arguments}))"""


def _local_name(path: str) -> str:
    """Return the last part of a path that says something, unless it has the user's name."""
    path = re.sub(r".*://[^/]*", "", without_secrets(path))  # A bucket's or a host's name goes too.
    parts = [part for part in Path(path).parts if not has_magic(part) and part != "model"]
    name = parts[-1].partition("@")[0] if parts else ""
    users = [Path.home().name, *re.findall("/(?:home|Users)/([^/]+)", path)]
    with suppress(KeyError, OSError):
        users.append(getpass.getuser())
    is_private = any(user.casefold() in name.casefold() for user in filter(None, users))
    return as_markdown(name) if re.match(r"\w", name) and not is_private else "(local)"


def _data_names(run: Run) -> tuple[list[str], list[str]]:
    """Return the data sets that are on the hub, and the names of all."""
    if run.text.own_rows or not run.cfg.data:
        return [], ["a program's own sequences" if run.text.own_rows else "the built-in sample"]
    weights = run.cfg.data_weights or [1] * len(run.cfg.data)
    on_hub = []
    names = []
    for entry, weight in zip(run.cfg.data, weights, strict=True):
        if weight and entry.startswith("hf://datasets/"):
            on_hub.append(hub.dataset_path(entry)[0])
            names.append(as_markdown(on_hub[-1]))
        elif weight:
            names.append(_local_name(entry))
    return list(dict.fromkeys(on_hub)), list(dict.fromkeys(names))


def _snippet(run: Run, model_type: str) -> str:
    net = run.cfg.model
    if net.image_size:
        return _PLAINTRAIN.format(arguments='["<CAPTION>"], ["image.jpg"]')
    if model_type == "plaintrain":
        return _PLAINTRAIN.format(arguments='["Your text"]')
    kind = "AutoModelForSeq2SeqLM" if net.encoder_layers else "AutoModelForCausalLM"
    return _TRANSFORMERS.format(kind=kind)


def text(run: Run, model_type: str, step: int, tokens: int, loss: float | None) -> str:
    """Return the card of the weights after `step` steps and so many target `tokens`."""
    hub_base = run.origin and run.origin.base_config.get("_hub_name")
    base = "none, trained from random weights"
    if run.cfg.init:
        base = as_markdown(hub_base) if hub_base else _local_name(run.cfg.init)
    datasets, names = _data_names(run)
    metadata = {"tags": ["plaintrain"], "base_model": hub_base, "datasets": datasets}
    if model_type != "plaintrain":
        metadata["library_name"] = "transformers"
    facts = {
        "Architecture": f"{model_type}, {summary.describe_model(lora.base(run.cfg.model))}",
        "Base model": base,
        "Data": ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if names[20:] else ""),
        "Training": f"{step:,} steps, {tokens:,} target tokens",
        f"Validation {run.selection_metric}": "not measured" if loss is None else f"{loss:.4f}",
    }
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value),
        "---\n\n# Model card\n\nThis model was trained with plaintrain.\n",
        *(f"- {name}: {value}" for name, value in facts.items()),
        "\nReplace `MODEL` by this model's folder or its name on the hub.\n",
        f"```python\n{_snippet(run, model_type)}\n```\n",
    ]
    return "\n".join(lines)
