"""Downloads from the Hugging Face hub, and from buckets."""

import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub

from config import UserError
from plaintrain.system import storage
from plaintrain.system.console import say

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


def _tries(error: BaseException | None) -> int:
    """How many are worth making. Its HTTP library depends on the client's version."""
    if status := _answer(error)[0]:
        return len(_WAITS) + 1 if status in (408, 429) or status >= 500 else 1
    kinds = ""
    while error:
        kinds += " ".join(f"{kind.__name__} " for kind in type(error).__mro__)
        error = error.__cause__ or error.__context__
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


def _assets(name: str) -> Path:
    """A folder of ours beside the hub's downloads."""
    return Path(huggingface_hub.constants.HF_HUB_CACHE).parent / "plaintrain" / name


def _mirror(objects: dict[str, tuple[int, str]]) -> Path:
    """The folder that has these `storage.objects` under their buckets' names, as they are now."""
    root = _assets("buckets")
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
