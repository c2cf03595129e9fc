"""Fetching files of known content. One appears under its name only when it is whole and checked."""

import hashlib
import http.client
import sys
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from hushgrad.errors import InputError

# Seconds that a server may stay silent.
_PATIENCE = 20
_PIECE = 2**16


@dataclass(frozen=True)
class File:
    name: str
    size: int
    sha256: str

    def is_at(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        return hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256


class _Failed(Exception):
    """One origin did not give one file."""


def fetch(files: Sequence[File], origins: Sequence[str], folder: Path) -> None:
    """Make `folder` hold `files`. Those that are there, and sound, are not asked for again."""

    def missing() -> list[File]:
        return [file for file in files if not file.is_at(folder / file.name)]

    try:
        if not missing():
            return
        folder.mkdir(parents=True, exist_ok=True)
        # Under torchrun, every rank comes here at once.
        with FileLock(folder / ".lock"):
            if wanted := missing():
                _fetch_all(wanted, list(origins), folder)
    except OSError as error:
        raise InputError(
            f"Cannot keep {folder.name} in {folder}: {error.strerror or error}. Free some space, "
            "or set XDG_CACHE_HOME to a folder that you can write to."
        ) from None


def _fetch_all(files: Sequence[File], origins: list[str], folder: Path) -> None:
    failures, done = [], 0
    # Readers pass over names that begin with a dot.
    partial = folder / ".partial"
    with _progress(folder, sum(file.size for file in files)) as show:
        for file in files:
            while True:
                try:
                    content = _download(f"{origins[0]}/{file.name}", file, done, show)
                    break
                except _Failed as failure:
                    failures.append(f"{origins.pop(0)}/{file.name}: {failure}")
                if not origins:
                    raise InputError(
                        f"Cannot fetch {folder.name} ({'; '.join(failures)}). Check the connection "
                        "and run the command again; the files that arrived whole are kept. Or set "
                        f"HUSHGRAD_DATA to a folder that holds {folder.name}/."
                    )
            try:
                partial.write_bytes(content)
                partial.replace(folder / file.name)
            finally:
                partial.unlink(missing_ok=True)
            done += file.size


def _download(url: str, file: File, done: int, show: Callable[[int], None]) -> bytearray:
    content = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=_PATIENCE) as response:
            while len(content) <= file.size and (piece := response.read(_PIECE)):
                content += piece
                show(done + min(len(content), file.size))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _Failed(getattr(error, "reason", None) or error) from None
    if hashlib.sha256(content).hexdigest() != file.sha256:
        cause = "it was cut short or changed" if len(content) < file.size else "it was changed"
        raise _Failed(f"its checksum is wrong, so {cause}")
    return content


@contextmanager
def _progress(folder: Path, total: int) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    print(f"Fetching {folder.name} into {folder}, once.", file=sys.stderr, flush=True)
    # Where standard error is not a terminal, the bar is drawn once, at the end.
    with progress.Progress(
        progress.TextColumn(folder.name, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.update(task, completed=size)
