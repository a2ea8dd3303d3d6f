"""What lies on the Hugging Face hub or in a bucket: models, and data sets' files."""

import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from urllib.parse import unquote

import filelock
import huggingface_hub
from huggingface_hub.hf_api import RepoFile

from plaintrain.settings import UserError
from plaintrain.system import storage
from plaintrain.system.console import causes, say

_WAITS = (1, 4, 15, 60, 120, 120)  # seconds before each further try; it counts requests over 300
_TRIES_UNREACHED = 3  # where it takes no connection at all


def _answer(error: BaseException | None) -> tuple[int, BaseException | None]:
    """The hub's status and its own error, which the client wraps in one about its cache. Or 0."""
    while error and not (status := getattr(getattr(error, "response", None), "status_code", 0)):
        error = error.__cause__
    return (status, error) if error else (0, None)


def _refusal(repo: str, error: Exception) -> UserError:
    status, answer = _answer(error)
    cause = " ".join(str(answer or error).split("\n\n")[0].split())
    if isinstance(answer, huggingface_hub.errors.GatedRepoError):
        mend = "It is gated: accept its terms on the hub, and set HF_TOKEN to a token of yours"
    elif status == 429 or status >= 500:
        mend = "The hub is busy: repeat the command later. With HF_TOKEN set, its limits are higher"
    elif status:
        mend = "Check the name, or pass a local path. If it is private or gated, set HF_TOKEN"
    else:
        mend = "Check the connection and the disk, or pass a local path"
    return UserError(
        f"{repo} is no local path, and the Hugging Face hub did not give it ({cause}). {mend}."
    )


def _tries(error: BaseException) -> int:
    """How many are worth making. Its HTTP library depends on the client's version."""
    if status := _answer(error)[0]:
        return len(_WAITS) + 1 if status in (408, 429) or status >= 500 else 1
    kinds = " ".join(kind.__name__ for cause in causes(error) for kind in type(cause).__mro__)
    if "OfflineMode" in kinds or not re.search("TransportError|RequestException", kinds):
        return 1
    is_unreached = re.search("ConnectError|ConnectTimeout|NewConnection|ProxyError", kinds)
    return _TRIES_UNREACHED if is_unreached else len(_WAITS) + 1


def patiently(repo: str, ask: Callable[[], Any], *, retry: bool = True) -> Any:
    """What the hub answers. While it is busy or drops the connection, it is asked again."""
    for tries in itertools.count(1):
        try:
            return ask()
        except Exception as error:  # The client's errors and its HTTP library's share no base.
            if not retry or tries >= min(_tries(error), len(_WAITS) + 1):
                raise _refusal(repo, error) from error
            answer, wait = _answer(error)[0] or "nothing", _WAITS[tries - 1]
        say(f"The hub answered {answer} for {repo}; trying again in {wait} s.", aside=True)
        time.sleep(wait)


def download(repo: str, patterns: Sequence[str], *, dataset: bool = False) -> Path:
    """The cached folder with the files of `repo` (NAME or NAME@REVISION) that match."""
    name, _, revision = repo.partition("@")
    options: Any = {"revision": revision or None, "allow_patterns": list(patterns)}
    options["repo_type"] = "dataset" if dataset else "model"
    return Path(patiently(repo, lambda: huggingface_hub.snapshot_download(name, **options)))


def _assets() -> Path:
    """A folder of ours beside the hub's downloads."""
    return Path(huggingface_hub.constants.HF_HUB_CACHE).parent / "plaintrain"


def _mirror(objects: dict[str, tuple[int, str]]) -> Path:
    """The folder that has these `storage.objects` under their buckets' names, as they are now."""
    root = _assets() / "buckets"
    for url, (_, version) in objects.items():
        copy = root / url.removeprefix("gs://")
        stamp = copy.with_name(f".{copy.name}.version")
        with filelock.FileLock(copy.with_name(f".{copy.name}.lock")):
            if not (copy.exists() and stamp.exists() and stamp.read_text() == version):
                storage.copy(storage.locate(url), copy)
                storage.write(stamp, version)
    return root


def _from_bucket(name: str, patterns: Sequence[str]) -> Path:
    """The matching files of a model's folder, or of a run's."""
    name = name.rstrip("/")
    wanted = [f"{name}/{inner}{pattern}" for inner in ("", "model/") for pattern in patterns]
    found = {
        url: about
        for url, about in storage.objects(name).items()
        if any(fnmatchcase(url, w) and url.count("/") == w.count("/") for w in wanted)
    }
    folder = _mirror(found) / name.removeprefix("gs://")
    for pattern in wanted:  # What the bucket no longer has must not be read from here.
        for copy in folder.glob(pattern.removeprefix(f"{name}/")):
            if copy.name[0] != "." and f"{name}/{copy.relative_to(folder)}" not in found:
                copy.unlink()
    return folder


def model_folder(name: str, patterns: Sequence[str]) -> Path:
    """`name` if it is a local folder, else the download of that model's matching files."""
    if storage.in_bucket(name):
        return _from_bucket(name, patterns)
    path, repo = Path(name).expanduser(), name.partition("@")[0]
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "~", os.sep)) or repo.count("/") > 1:
        raise UserError(f"{name} is not a folder; give a model's folder or its name on the hub.")
    return download(name, patterns)


def converted(name: str) -> str | None:
    """The revision in which the hub's own bot has turned a model's pickles into safetensors."""
    with suppress(Exception):  # The caller has advice for a model without one.
        requests = huggingface_hub.get_repo_discussions(name, author="SFconvertbot")
        return next(f"{name}@{found.git_reference}" for found in requests if found.is_pull_request)
    return None


# --- Data, listed without a download and fetched a file at a time ---


REMOTE = "hf://", "gs://"
_HUB_PATH = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(@(?:refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*?))?/*"
)


@dataclass(frozen=True)
class File:
    """As much of a Path as the readers use. To open one on the hub is to fetch it."""

    url: str
    size: int
    version: str  # The hub's commit, or the object's generation.
    sha256: str | None  # if the listing has it
    content: str  # It changes when the bytes do.
    cache: Path  # where a copy lies until it is tokenised
    copy: Path | None = None  # that copy, for those who need not ask

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def _kept(self) -> Path:
        name = hashlib.sha256(f"{self.url} {self.content}".encode()).hexdigest()[:24]
        return self.cache / f"unfinished-download-{name}"

    def resolve(self) -> str:
        return self.url

    def stat(self) -> Any:
        return SimpleNamespace(st_size=self.size)

    def open(self, mode: str = "rb") -> IO[bytes]:
        if storage.in_bucket(self.url) and not self.copy:
            return storage.locate(self.url).open("rb")
        return (self.copy or self.fetch()).open("rb")

    def fetch(self) -> Path:
        """A copy in the cache, unless the hub's own has one."""
        if not storage.in_bucket(self.url):
            repo, path = _on_the_hub(self.url)
            where: Any = {"repo_type": "dataset", "revision": self.version}
            name = repo.partition("@")[0]
            if isinstance(own := huggingface_hub.try_to_load_from_cache(name, path, **where), str):
                return Path(own)
        if not (copy := self._kept / "whole").exists():
            self._kept.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._kept) as scratch:
                if storage.in_bucket(self.url):
                    storage.copy(storage.locate(self.url), draft := Path(scratch, "draft"))
                else:
                    get = partial(huggingface_hub.hf_hub_download, name, path, local_dir=scratch)
                    draft = Path(patiently(repo, partial(get, **where)))
                draft.replace(copy)
        return copy


def forget(files: Iterable[Any]) -> None:
    """Delete the copies of those that are remote, and what a kill has left of one."""
    for file in files:
        if isinstance(file, File):
            shutil.rmtree(file._kept, ignore_errors=True)


def _on_the_hub(name: str) -> tuple[str, str]:
    """NAME or NAME@REVISION, and the path in it."""
    if match := _HUB_PATH.fullmatch(name):
        return match[1] + unquote(match[2] or ""), match[3] or ""
    raise UserError(f"{name} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH].")


def matches(pattern: str, url: str, *, inside: bool = False) -> bool:
    """Whether `url` fits the glob, or lies `inside` a folder that does."""

    def fit(wanted: list[str], parts: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted and (inside or not parts)
        if wanted[0] == "**":
            return fit(wanted[1:], parts) or fit(wanted, parts[1:])
        is_alike = parts[0] == wanted[0] or fnmatchcase(parts[0], wanted[0])
        return is_alike and fit(wanted[1:], parts[1:])

    return fit(pattern.rstrip("/").split("/"), url.split("/"))


def fixed(pattern: str) -> str:
    """The folder in which a glob starts to search."""
    return re.split(r"[^/]*[*?\[]", pattern)[0].rstrip("/")


def _folder(name: str) -> Path:
    """For what is kept of `name`, beside the hub's own downloads."""
    return _assets() / hashlib.sha256(name.encode()).hexdigest()[:24]


def _ask_the_hub(name: str) -> list[list[Any]]:
    """For each file, the first fields of a File. That is kept, and so are the card's configs."""
    repo, path = _on_the_hub(name)
    (id, _, revision), root = repo.partition("@"), name.rstrip("/").removesuffix(path).rstrip("/")
    about = huggingface_hub.dataset_info(id, revision=revision or None)
    folder = (fixed(path) if fixed(path) != path else path.rpartition("/")[0]) or None
    where: Any = {"repo_type": "dataset", "revision": about.sha, "recursive": True}
    rows = [
        [f"{root}/{f.path}", f.size, str(about.sha), f.lfs.sha256 if f.lfs else None, f.blob_id]
        for f in huggingface_hub.list_repo_tree(id, folder, **where)
        if isinstance(f, RepoFile)
    ]
    card = about.card_data.to_dict() if about.card_data else {}
    storage.write(_folder(name) / "configs.json", json.dumps(card.get("configs", [])))
    storage.write(_folder(name) / "listing.json", json.dumps(rows))
    return rows


def listing(name: str, cache: Path) -> list[File]:
    """The files of `name`. Where the hub does not answer, those that it last gave."""
    if storage.in_bucket(name):
        found = storage.objects(fixed(name)).items()
        rows: Any = [[url, size, version, None, version] for url, (size, version) in found]
    else:
        (repo, _), last = _on_the_hub(name), _folder(name) / "listing.json"
        try:
            rows = patiently(repo, partial(_ask_the_hub, name), retry=not last.exists())
        except UserError:
            if not (last.exists() or huggingface_hub.constants.HF_HUB_OFFLINE):
                raise
            rows = json.loads(last.read_bytes()) if last.exists() else []
    hidden, files = re.compile(r"/(\.|~\$)"), [File(*row[:5], cache) for row in rows]  # type: ignore[call-arg]
    files = [file for file in files if not hidden.search(file.url, len(fixed(name)))]
    return [file for file in files if matches(name, file.url, inside=True)]


def configs(name: str) -> tuple[dict[str, list[str]], str | None]:
    """By the card of a listed data set: the paths or globs of each config, and the default one."""

    def paths(files: Any) -> list[str]:
        if isinstance(files, dict):
            return paths(files.get("path", list(files.values())))
        return (
            [path for each in files for path in paths(each)] if isinstance(files, list) else [files]
        )

    found, default = {}, "default"
    with suppress(OSError, TypeError, KeyError):  # Anyone may write a card.
        for config in json.loads((_folder(name) / "configs.json").read_bytes()):
            own, folder = str(config["config_name"]), config.get("data_dir", ".")
            found[own] = [str(Path(folder, path)) for path in paths(config.get("data_files", "**"))]
            default = own if config.get("default") else default
    return found, default


def is_in(pattern: str, file: Any) -> bool:
    """Whether a data set's `file`, or its download, fits a `pattern` that starts at its top."""
    path = _on_the_hub(str(file))[1] if isinstance(file, File) else str(file)
    return matches(f"**/{pattern}" if isinstance(file, Path) else pattern, path, inside=True)


def download_data(name: str) -> tuple[Path, str]:
    """All of `name`, to keep: a folder, and the pattern that means `name` there."""
    if storage.in_bucket(name):
        wanted = name, name.removesuffix(".bin") + ".idx"
        found = storage.objects(fixed(wanted[0])) | storage.objects(fixed(wanted[1]))
        found = {k: v for k, v in found.items() if any(matches(w, k, inside=True) for w in wanted)}
        return _mirror(found), name.removeprefix("gs://")
    repo, path = _on_the_hub(name)
    loose = path.replace("**/", "*") or "*"  # The hub's * crosses folders, and **/ demands one.
    patterns = [loose, f"{loose}/*", f"{loose.removesuffix('.bin')}.idx"]
    return download(repo, patterns, dataset=True), path
