"""Choose the data among the files that --data names, and sort it into splits by name."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any, NamedTuple

from plaintrain.hf import hub
from plaintrain.inputs import files, images
from plaintrain.inputs.cache import cache_folder
from plaintrain.inputs.fields import some
from plaintrain.inputs.files import File
from plaintrain.settings import Config, UserError
from plaintrain.system import workers
from plaintrain.system.console import say

WIKIPEDIA = "hf://datasets/wikimedia/wikipedia/20231101.en"
SIDES = ".source", ".src", ".target", ".tgt", ".trg"  # Two such files hold pairs, line by line.
_NOT_DATA = re.compile(
    r"(.*[-_. ])?(licen[cs]es?|readme|urls|(md5|sha\d+|check)sums?)([-_. ].*)?\.(txt|json|csv|tsv)"
    r"|(copying|notice|citation|changelog|authors|requirements|manifest|state|merges)\.\w+"
    r"|dataset_(infos?|dict)\.json|(tokenizer|vocab)\w*\.json|cache-[0-9a-f]+.*\.arrow"
)
# These are the split names that `datasets` knows, and a few more. "evaluation" counts as the test
# split if there is a validation split too.
_SPLIT_WORDS = {
    "train": "train training",
    "validation": "validation valid val dev heldout holdout",
    "test": "test testing devtest",
    "evaluation": "eval evaluation",
}
_SPLITS = {
    word + ending: split
    for split, words in _SPLIT_WORDS.items()
    for word in words.split()
    for ending in ("", "set", "data", "split")
}

Chooser = Callable[[list[File]], list[File]]  # It picks the data among a folder's files.


class Listing(NamedTuple):
    """The data files of some entries of --data."""

    train: list[File]
    validation: list[File]
    test: list[File]


@dataclass(frozen=True, eq=False)
class Source:
    """Files of one kind that are trained on or evaluated together."""

    kind: str  # one of the kinds in records.py
    hashes: dict[File, str]  # of each file's content
    settings: Any  # all else that decides the tokens, except for the tokenizer
    digest: str  # a hash of the files and the settings
    name: str = ""  # in a mixture; empty for --eval-data
    weight: int = 1  # A source of weight 0 is only evaluated.
    captions: Sequence[Any] = ()  # for images: a Caption for each record


def of_format(found: list[File], *formats: str) -> list[File]:
    """Return the files that have one of these `formats`."""
    return [file for file in found if file.format in formats]


def describes_the_data(file: File) -> bool:
    """Return whether a file is a license, a readme, a list of URLs or the like."""
    if _NOT_DATA.fullmatch(file.name):
        return True
    if file.remote or not file.name.endswith(".txt"):
        return False
    with file.local.open("rb") as raw:
        words = raw.read(1000).split()
    return bool(words) and all(b"://" in word for word in words[:-1] or words)  # a list of URLs


def text_files(found: list[File]) -> list[File]:
    """Choose shards with any plain text beside them, else token files, else tables.

    Tables come last because they are often metadata. A short note does not displace them.
    """
    found = [file for file in found if not describes_the_data(file)]
    shards = of_format(found, ".jsonl", ".parquet", ".arrow", *SIDES)
    shards += [
        f for f in of_format(found, ".json") if f.is_named or f.name.endswith(files.COMPRESSED)
    ]
    text = of_format(found, ".txt")
    others = of_format(found, ".bin") or of_format(found, ".json", ".csv", ".tsv")
    if shards or (text and 4 * sum(f.size for f in text) >= sum(f.size for f in others)):
        return shards + text
    return others


def list_entry(cfg: Config, name: str, choose: Chooser = text_files) -> list[File]:
    """List the data files of one path, glob or URL. A file that is named alone is always data."""
    found = files.list_files(name, cache_folder(cfg)) if name else []
    if choose is not text_files or cfg.model.vision_codes:  # Images and codes need their neighbors.
        with workers.threads(8) as threads:
            list(threads.map(File.fetch, [file for file in found if file.remote]))
    elif "://" in name and of_format(found, ".bin"):
        indexes = re.sub(r"\.bin\b", ".idx", name)
        for index in of_format(files.list_files(indexes, cache_folder(cfg)), ".idx"):
            index.fetch()
    if len(found) == 1 and found[0].is_named:
        return found
    chosen = set(choose(found))
    if not chosen and re.fullmatch("[0-9a-f]{24}", name):  # A run records this for custom rows.
        raise UserError("this run had a program's own rows; repeat that program's whole command.")
    if not chosen:
        raise UserError(f"no data file was found at {name}; check the path.")
    left_out = [file for file in found if file not in chosen and file.format != ".idx"]
    if left_out and choose is text_files:
        say(
            f"Left out, as no data or as it may be metadata: {some(left_out)}. Name one to read it."
        )
    return [file for file in found if file in chosen]


# --- Splits and configs ---


def _words(name: str) -> list[str]:
    """Return the words of a file's or a folder's name, without numbers and extensions."""
    name = re.sub(r"(\.(txt|raw|tokens|gz|zst|bz2|xz))+$", "", name.lower())
    return [word for word in re.findall("[a-z]+", name) if word not in ("of", "part", "set")]


def _splits(found: list[File]) -> dict[File, str]:
    """Return each file's split or "", from the nearest name on its path that has a split's word.

    A book may be called turing_test.txt. So in the name of a .txt file or a folder the word must
    stand alone, unless a neighbor has "train" in its name. An image's own name never counts.
    """
    folders_with_train = {
        file.parts[:depth]
        for file in found
        for depth, name in enumerate(file.parts)
        if "train" in _words(name)
    }

    def split_of(file: File) -> str:
        names = file.parts[:-1] if file.name.endswith(images.ENDINGS) else file.parts
        for depth in reversed(range(len(names))):
            words = _words(names[depth])
            splits = [_SPLITS[word] for word in words if word in _SPLITS]
            is_shard = depth == len(file.parts) - 1 and not file.name.endswith(".txt")
            if splits and (len(words) == 1 or is_shard or names[:depth] in folders_with_train):
                return "train" if "train" in splits else splits[-1]
        return ""

    splits = {file: split_of(file) for file in found}
    evaluation = "test" if "validation" in splits.values() else "validation"
    return {file: evaluation if name == "evaluation" else name for file, name in splits.items()}


def _one_config(cfg: Config, url: str, found: list[File], strict: bool) -> list[File]:
    """Keep the default config of a data set on the hub, since its configs often repeat a text."""
    card = partial(hub.dataset_configs, url)
    patterns, default = files.last_known(url, card, cache_folder(cfg), "configs")
    configs = defaultdict(list)
    for file, split in _splits(found).items():
        path = hub.dataset_path(str(file))[2]
        for config, globs in patterns.items():
            if any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") for each in globs):
                configs[config].append(file)
        if split and not patterns:  # Without a card, each folder that has splits is a config.
            folders = [name for name in file.parts[:-1] if not _SPLITS.keys() & _words(name)]
            configs["/".join(folders)].append(file)
    if len(configs) < 2 or len(found) in map(len, configs.values()):
        return found
    if default in configs:
        say(f"Of the configs of {url}, only its default is read: {default}.")
        return configs[default]
    if strict:
        raise UserError(
            f"{url} has the configs {some(sorted(configs))}, which may hold the same text. Give "
            f"the folder of one, or {url.rstrip('/')}/** for all."
        )
    return found


def _refuse_several_training_splits(name: str, found: list[File]) -> None:
    """Raise for splits such as train_sft and train_prefs, which often hold the same records."""
    splits = {}
    for file in found:
        if re.search(r"-\d{5}-of-\d{5}", file.name):  # This is how `datasets` names its shards.
            for part in file.parts:
                split = part.lower().partition("-")[0]
                if re.match("train(_|$)", split):
                    splits[tuple(_words(split))] = split
                    example = str(file).rpartition(part)[0] + part[: len(split)]
    if len(splits) > 1:
        raise UserError(
            f"{name} has the training splits {some(sorted(splits.values()))}, which may hold the "
            f"same records. Name one, as in '{example}*', or give '{name.rstrip('/')}/**' for all."
        )


def find(
    cfg: Config,
    names: Sequence[str],
    choose: Chooser = text_files,
    *,
    to_validate: bool = False,
    strict: bool = True,
) -> Listing:
    """List the data files of `names` by split. With `to_validate`, they are --eval-data.

    A folder that may hold the same records several times is an error only if `strict`.
    """
    distinct: dict[str, File] = {}
    for name in names:
        if name == "wikipedia" and not Path(name).exists():
            name = WIKIPEDIA
        found = list_entry(cfg, name, choose)
        if name.startswith("hf://datasets/") and not has_magic(name):
            found = _one_config(cfg, name, found, strict)
        if strict and not (to_validate or has_magic(name)):
            _refuse_several_training_splits(name, found)
        if all(file.identity in distinct for file in found):
            fix = "" if to_validate else " To give it more weight, use --data-weights."
            say(f"Warning: {name} is given twice, and is read once.{fix}")
        for file in found:
            distinct.setdefault(file.identity, file)

    found = list(distinct.values())
    splits = _splits(found)
    train, validation, test = (
        [file for file in found if (splits[file] or "train") == split]
        for split in ("train", "validation", "test")
    )
    if to_validate:  # A whole data set stands for its validation split.
        is_whole = "train" in splits.values() and len(found) > len(names)
        return Listing([], (validation or test or train) if is_whole else found, [])
    if found and not train:
        if not all(_SPLITS.keys() & _words(Path(name).name) for name in names):
            raise UserError(
                f"--data holds only a validation or test split: {some(found)}. "
                "To train on such a file, name it."
            )
        return Listing(found, [], [])
    if unused := test + (validation if cfg.eval_data else []):
        say(f"Not trained on, as a validation or test split: {some(unused)}")
    if validation and not cfg.eval_data:
        say(f"Held out, as the validation split: {some(validation)}")
    return Listing(train, validation, test)
