"""Which files a name stands for, and which of those to train and to evaluate on."""

import glob
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from plaintrain.hf import hub
from plaintrain.inputs import images, parsers
from plaintrain.inputs.cache import cache_folder
from plaintrain.inputs.readers import file_format, some
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say

WIKIPEDIA = "hf://datasets/wikimedia/wikipedia/20231101.en"

_FORMATS = (".txt", ".jsonl", ".parquet")
SIDES = (".source", ".src", ".target", ".tgt", ".trg")  # of pairs, a line of each for one
_OFTEN_METADATA = (".json", ".csv", ".tsv")
_ABOUT_THE_DATA = re.compile(
    r"(.*[-_. ])?(licen[cs]es?|readme|urls|(md5|sha\d+|check)sums?)([-_. ].*)?\.(txt|json|csv|tsv)"
    r"|(copying|notice|citation|changelog|authors|requirements|manifest|state|merges)\.\w+"
    r"|dataset_(infos?|dict)\.json|(tokenizer|vocab)\w*\.json|cache-[0-9a-f]+.*\.arrow"
)
# Those of `datasets`, and a few more. Its "evaluation" is a test split, unless none is to validate.
_MEANINGS = {
    "train": "train training",
    "validation": "validation valid val dev heldout holdout",
    "test": "test testing devtest",
    "evaluation": "eval evaluation",
}
_SPLITS = {
    word + ending: split
    for split, words in _MEANINGS.items()
    for word in words.split()
    for ending in ("", "set", "data", "split")
}


class Listing(NamedTuple):
    """What some entries of --data hold. A file is a Path, or stands in for one."""

    train: list[Any]
    validation: list[Any]


def _spelled_out(name: str) -> str:
    return WIKIPEDIA if name == "wikipedia" and not Path(name).exists() else name


def _on_disk(name: str) -> tuple[Path, str]:
    """A folder, and the pattern that means `name` there."""
    if (name := _spelled_out(name)).startswith(hub.REMOTE):
        return hub.download_data(name)
    return Path(), str(Path(name).expanduser())


def _walk(root: Path, pattern: str) -> tuple[list[Path], list[Path]]:
    """The files that match, and those inside the folders that do."""
    names = [pattern]
    if not (root / pattern).exists():
        names = glob.glob(pattern, root_dir=root, recursive=True)
    named, inside = list[Path](), list[Path]()
    for path in (root / name for name in names):
        if path.is_dir():  # glob leaves out hidden files and folders. Office's locks start with ~$.
            found = (path / name for name in glob.glob("**", root_dir=path, recursive=True))
            inside += [file for file in found if not (file.is_dir() or file.name.startswith("~$"))]
        else:
            named.append(path)
    return named, inside


def _nothing_at(name: str, endings: Sequence[str]) -> UserError:
    if re.fullmatch("[0-9a-f]{24}", name):  # That is what a run records in place of such files.
        return UserError("this run had a program's own rows; repeat that program's whole command.")
    formats = (*endings, ".arrow", *_OFTEN_METADATA, ".bin") if endings == _FORMATS else endings
    return UserError(f"no {', '.join(formats)} file was found at {name}; check the path.")


# --- By endings alone: for pictures and benchmarks ---


def find_files(names: Sequence[str], *, endings: Sequence[str] = _FORMATS) -> list[Path]:
    """The files that paths, folders, globs and hub paths stand for: each once, in a fixed order."""
    files: dict[Path, Path] = {}
    for name in names:
        if not (found := _matches(*_on_disk(name), endings) if name else []):
            raise _nothing_at(name, endings)
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _matches(root: Path, pattern: str, endings: Sequence[str]) -> list[Path]:
    if (root / pattern).is_file():
        return [root / pattern]

    def with_ending(files: list[Path], *endings: str) -> list[Path]:
        return sorted(
            f for f in files if Path(f.name.lower().removesuffix(".gz")).suffix in endings
        )

    named, inside = _walk(root, pattern)
    files, doubtful = named + inside, with_ending(named + inside, *_OFTEN_METADATA)
    bare = [
        file for file in files if ".txt" in endings and re.fullmatch(r"(?i)[^.]*\.gz", file.name)
    ]
    chosen = sorted(with_ending(files, *endings) + with_ending(named, ".json") + bare)
    if ".png" in endings and not with_ending(files, ".txt", ".jsonl"):  # An imagefolder's captions.
        chosen += sorted(file for file in files if file.name.lower() == "metadata.csv")
    chosen = chosen or with_ending(files, ".bin") or doubtful
    if left := sorted(set(doubtful) - set(chosen)):
        say(f"Left out, as it may be metadata: {some(left)}. Name a file to read it.")
    return chosen


# --- A corpus as it is published ---


def _is_about_the_data(file: Any) -> bool:
    if _ABOUT_THE_DATA.fullmatch(file.name.lower()):
        return True
    if not isinstance(file, Path) or file.suffix.lower() != ".txt":
        return False
    with file.open("rb") as raw:
        words = raw.read(1000).split()
    return bool(words) and all(b"://" in word for word in words[:-1] or words)


def _data_among(files: list[Any], named: list[Any]) -> list[Any]:
    """Shards with the text beside them; else ids, else tables, unless plain text outweighs them."""

    def of(*formats: str) -> list[Any]:
        return [file for file in candidates if file_format(file) in formats]

    def size(files: list[Any]) -> int:
        return sum(file.stat().st_size for file in files)

    candidates, matched = [file for file in files if not _is_about_the_data(file)], set(named)
    shards, text = of(".jsonl", ".parquet", ".arrow", *SIDES), of(".txt")
    shards += [f for f in of(".json") if f in matched or f.name.lower().endswith(parsers.PACKED)]
    others = of(".bin") or of(*_OFTEN_METADATA)
    return shards + text if shards or (text and 4 * size(text) >= size(others)) else others


def _words(name: str) -> list[str]:
    """Without numbers and endings."""
    name = re.sub(r"(\.(txt|raw|tokens|gz|zst|bz2|xz))+$", "", name.lower())
    return [word for word in re.findall("[a-z]+", name) if word not in ("of", "part", "set")]


def _splits(places: dict[Any, tuple[str, ...]], known: dict[str, str]) -> dict[Any, str]:
    """For each file, its split or "", by the nearest name that has a `known` word.

    A book may be called turing_test.txt. So for a .txt file or a folder the word must be the
    whole name, unless it has a neighbour with "train" in its name. A picture's name never counts.
    """
    with_train = {p[:n] for p in places.values() for n in range(len(p)) if "train" in _words(p[n])}

    def split(file: Any, parts: tuple[str, ...]) -> str:
        is_picture = file.name.lower().endswith(images.ENDINGS)
        for n in reversed(range(len(parts) - is_picture)):
            words = _words(parts[n])
            is_shard = n == len(parts) - 1 and not file.name.lower().endswith(".txt")
            found = [known[word] for word in words if word in known]
            if found and (len(words) == 1 or parts[:n] in with_train or is_shard):
                return "train" if "train" in found else found[-1]
        return ""

    splits = {file: split(file, parts) for file, parts in places.items()}
    meant = "test" if "validation" in splits.values() else "validation"
    return {file: meant if name == "evaluation" else name for file, name in splits.items()}


def _place(file: Any, name: str) -> tuple[str, ...]:
    """The names that lead to `file` from the folder where the entry `name` starts to search."""
    fixed = Path(name if Path(name).exists() else hub.fixed(name))
    parts = Path(str(file)).parts
    return parts[len(fixed.expanduser().parts) :] or parts[-1:]


def _one_config(name: str, entry: dict[Any, tuple[str, ...]]) -> dict[Any, tuple[str, ...]]:
    """A data set on the hub may have several, which often hold the same text."""
    if not name.startswith("hf://") or re.search(r"[*?\[]", name):
        return entry
    patterns, default = hub.configs(name)
    configs = {
        config: [file for file in entry if any(hub.is_in(own, file) for own in paths)]
        for config, paths in patterns.items()
    }
    for file, split in ({} if patterns else _splits(entry, _SPLITS)).items():
        folders = [part for part in entry[file][:-1] if not _SPLITS.keys() & set(_words(part))]
        if split:  # Without a card, each folder that has splits is one.
            configs.setdefault("/".join(folders), []).append(file)
    configs = {config: files for config, files in configs.items() if files}
    if len(configs) < 2 or len(entry) in map(len, configs.values()):
        return entry
    if default not in configs:
        raise UserError(
            f"{name} has the configs {some([*configs])}, which may hold the same text. Give the "
            f"folder of one, or {name.rstrip('/')}/** for all."
        )
    say(f"Of the configs of {name}, only its default is read: {default}.")
    return {file: entry[file] for file in configs[str(default)]}


def _entry(cfg: Config, name: str) -> dict[Any, tuple[str, ...]]:
    """The data files of one entry, each with its place."""
    found, named = list[Any](), list[Any]()
    if name.startswith(hub.REMOTE) and (found := hub.listing(name, cache_folder(cfg))):
        named = [file for file in found if hub.matches(name, str(file))]
        if any(file_format(file) == ".bin" for file in _data_among(found, named)):
            found = []  # Ids are read in place.
    if not found:
        root, pattern = _on_disk(name)
        named, inside = _walk(root, pattern)
        name, found = str(root / pattern), named + inside
    if [str(file) for file in found] == [name]:  # A named file is read whatever it is called.
        return {found[0]: (found[0].name,)}
    chosen = sorted(set(_data_among(found, named)), key=lambda file: Path(str(file)))
    if left := sorted(str(f) for f in set(found) - set(chosen) if file_format(f) != ".idx"):
        say(f"Left out, as no data or as it may be metadata: {some(left)}. Name one to read it.")
    return {file: _place(file, name) for file in chosen}


def find(
    cfg: Config,
    names: Sequence[str],
    find_pictures: Any = None,
    *,
    held_out: bool,
    words: dict[str, str] = _SPLITS,
    all_configs: bool = False,
) -> Listing:
    """The files of `names`, in splits by these `words`. For `held_out` ones, all are in `train`."""
    files, places = dict[Any, Any](), dict[Any, tuple[str, ...]]()
    for name in map(_spelled_out, names):
        path = name
        if name and (find_pictures or cfg.model.vision_codes):  # These have files beside them.
            path = str(Path(*_on_disk(name)))
        if find_pictures:
            entry = {file: _place(file, path) for file in find_pictures([path])}
        else:
            entry = _entry(cfg, path) if name else {}
        entry = entry if all_configs else _one_config(name, entry)
        if not entry:
            raise _nothing_at(name, _FORMATS)
        if all(file.resolve() in files for file in entry):
            mend = "" if held_out else " To give it more weight, use --data-weights."
            say(f"Warning: {name} is given twice, and is read once.{mend}")
        for file, place in entry.items():
            places.setdefault(files.setdefault(file.resolve(), file), place)
    splits = _splits(places, words)
    train, validation, test = (
        [file for file in places if splits[file] in kinds]
        for kinds in (("train", ""), ("validation",), ("test",))
    )
    if held_out:  # Of a whole data set, that is its validation split.
        is_whole = "train" in splits.values() and len(places) > len(names)
        return Listing((validation or test or train) if is_whole else [*places], [])
    if places and not train:
        if not all(words.keys() & set(_words(name.rstrip("/").split("/")[-1])) for name in names):
            raise UserError(
                f"--data holds only a validation or test split: {some([*places])}. "
                "To train on such a file, name it."
            )
        return Listing([*places], [])
    if unused := test + (validation if cfg.eval_data else []):
        say(f"Not trained on, as a validation or test split: {some(unused)}")
    if validation and not cfg.eval_data:
        say(f"Held out, as the validation split: {some(validation)}")
    return Listing(train, validation)


# --- The text that a full-size preset trains on when an accelerator's run has no --data ---


class _Corpus(NamedTuple):
    path: str
    name: str
    download_gb: int  # Both sizes are rough.
    tokens_gb: int


_PASSING_GB = 9  # of downloaded files, on the disk at once
_EDU = "hf://datasets/HuggingFaceFW/fineweb-edu/sample"
_WIKIPEDIA = _Corpus(WIKIPEDIA, "the English Wikipedia (CC BY-SA)", 12, 15)
_EDU_10 = _Corpus(f"{_EDU}/10BT", "10B tokens of FineWeb-Edu (ODC-By)", 29, 32)
_EDU_100 = _Corpus(f"{_EDU}/100BT", "100B tokens of FineWeb-Edu (ODC-By)", 290, 320)
_BY_PRESET = {"bart_base": _WIKIPEDIA, "bart_large": _WIKIPEDIA, "gpt2_small": _EDU_10}
_BY_PRESET |= {"bart_fast": _WIKIPEDIA, "gpt_fast": _EDU_10, "llama_1b": _EDU_10}
_BY_PRESET |= dict.fromkeys(["llama_7b", "llama_70b", "mixtral_8x7b"], _EDU_100)


def _room_gb(cache: Path) -> float:
    """What is free, and the tokens that are there already, which may be the corpus's own."""
    there = next(path for path in (cache, *cache.absolute().parents) if path.exists())
    held = sum(file.stat().st_size for file in cache.glob("tokens-*/*.bin"))
    return (shutil.disk_usage(there).free + held) / 1e9


def with_default(cfg: Config, platform: str, earlier: Config | None) -> Config:
    """`cfg` with its preset's corpus, if it is to have that. A run keeps what it had `earlier`."""
    if cfg.data or not (corpus := _BY_PRESET.get(cfg.preset)):
        return cfg
    trains = platform != "cpu" and not cfg.is_idle
    if not (earlier.data == (corpus.path,) if earlier else trains):
        return cfg
    cache = cache_folder(cfg)
    if (room := _room_gb(cache)) < (needed := corpus.tokens_gb + _PASSING_GB):
        raise UserError(
            f"without --data, {cfg.preset} trains on {corpus.name}. That needs about {needed} GB "
            f"of disk in {cache}, which has room for {room:,.0f}. Give a --cache-dir on a larger "
            "disk, or other --data."
        )
    say(
        f"No --data was given, so this trains on {corpus.name}: {corpus.path}\n"
        f"Unless they are there already, it downloads about {corpus.download_gb} GB, a few files "
        f"at a time, and keeps about {corpus.tokens_gb} GB of tokens in {cache} on each host."
    )
    return replace(cfg, data=(corpus.path,))
