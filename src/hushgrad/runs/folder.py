"""The run folder: its layout, its lock, and the order of writes that makes it safe to kill.

A run has begun once private/run.json exists, and has finished once model/ exists. Each appears
in one rename, after everything that it relies on.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import safetensors.numpy
from pydantic import ValidationError
from safetensors import SafetensorError

from hushgrad.data.rows import Index
from hushgrad.errors import RunError
from hushgrad.runs import checkpoint, files, published
from hushgrad.runs.record import Record

_RECORD, _SPLIT, _CHECKPOINT = "run.json", "split.safetensors", "checkpoint.safetensors"
_HISTORY, _RESULT, _LOCK = "history.json", "result.json", "lock"
_OURS = {_RECORD, _SPLIT, _CHECKPOINT, _HISTORY, _RESULT, _LOCK}


class RunFolder:
    """Reading needs no lock. To write, enter it as a context and call `claim`.

    `command` is the one that would write. It can resume only its own runs.
    """

    def __init__(self, path: str | Path, command: str = "train") -> None:
        self.path, self._command = Path(path).expanduser(), command
        self.model, self.private = self.path / "model", self.path / "private"
        self.checkpoint_path = self.private / _CHECKPOINT
        self._lock: filelock.BaseFileLock | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    # Reading

    @property
    def finished(self) -> bool:
        return self.model.exists()

    @property
    def has_result(self) -> bool:
        return (self.private / _RESULT).exists()

    def record(self) -> Record:
        path = self.private / _RECORD
        if not self.private.is_dir():
            raise RunError(f"{self.path} has no private/ half, which this needs.")
        try:
            return Record(**files.read_json(path, "run"))
        except ValidationError as error:
            if all(found["type"] == "extra_forbidden" for found in error.errors()):
                raise RunError(f"{path} is from a newer hushgrad. Upgrade hushgrad.") from None
            raise files.damaged(path, "lacks something that hushgrad wrote") from None

    def split(self) -> dict[str, Index]:
        """The row numbers, in the data as read, of each split that was drawn from it."""
        path = self.private / _SPLIT
        try:
            return safetensors.numpy.load(files.read_bytes(path))
        except SafetensorError:
            raise files.damaged(path, "cannot be read") from None

    def checkpoint_header(self) -> dict[str, Any]:
        return checkpoint.header(files.read_bytes(self.checkpoint_path), self.checkpoint_path)

    def history(self) -> list[dict[str, Any]]:
        return list(files.read_json(self.private / _HISTORY, "history").get("evaluations", []))

    def last_shown(self) -> int:
        """The step of the last evaluation, or 0 if the history's copy is lost."""
        try:
            return max((int(entry["step"]) for entry in self.history()), default=0)
        except (RunError, KeyError, TypeError, ValueError):
            return 0

    def result(self) -> dict[str, Any]:
        return files.read_json(self.private / _RESULT, "result")

    def holds_run(self) -> bool:
        """Whether there is a run here, whole or not, with anything to lose."""
        if (self.private / _RECORD).exists() or published.is_model(self.model):
            return True
        if not self.checkpoint_path.exists():
            return False
        try:
            return bool(self.checkpoint_header()["step"])
        except RunError:
            return True

    # Writing

    def claim(self, *, resume: bool, overwrite: bool) -> Record | None:
        """The record to resume from, if any. It makes nothing where there was nothing."""
        try:
            self._require_ours()
            if self.private.is_dir():
                self._acquire()
            if overwrite or not self.holds_run():
                return None
        except OSError as error:
            raise RunError(f"Cannot use {self.path}: {error.strerror}.") from None
        if not resume:
            raise RunError(
                f"{self.path} already holds a run. Give --resume to finish it, "
                "--overwrite to replace it, or another --out."
            )
        if (record := self.record()).command != self._command:
            raise RunError(
                f"The run in {self.path} was begun by `hushgrad {record.command}`. "
                "Resume it with that command."
            )
        return record

    def begin(
        self, record: Record, split: Mapping[str, Index], state: Mapping[str, Any], overwrite: bool
    ) -> None:
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.private.mkdir(mode=0o700, exist_ok=True)
            self.private.chmod(0o700)
        # Another process may have come while the data was being read.
        self.claim(resume=False, overwrite=overwrite)
        with files.writing(self.path):
            if self.model.exists():
                self.model.rename(self.private / f"replaced{files.UNFINISHED}")
            (self.private / _RECORD).unlink(missing_ok=True)
            self._remove(lambda path: path.name != _LOCK)
        files.write_bytes(self.private / _SPLIT, safetensors.numpy.save(dict(split)))
        self.save(record, state)
        files.write_json(self.private / _RECORD, "run", record.stored())

    def save(self, record: Record, state: Mapping[str, Any]) -> None:
        files.write_bytes(self.checkpoint_path, checkpoint.encode({"run": record.id, **state}))
        # A copy to read without the checkpoint. It is written second, so it is never ahead.
        self.save_history(state["history"])

    def save_history(self, history: list[dict[str, Any]]) -> None:
        files.write_json(self.private / _HISTORY, "history", {"evaluations": history})

    def finish(self, result: Mapping[str, Any], write_model: Callable[[Path], None]) -> None:
        files.write_json(self.private / _RESULT, "result", result)
        staged = self.private / f"model{files.UNFINISHED}"
        with files.writing(self.model):
            try:
                staged.mkdir()
                write_model(staged)
                for path in [*staged.rglob("*"), staged]:
                    files.sync(path)
                staged.rename(self.model)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
            files.sync(self.path)

    def _require_ours(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise RunError(f"{self.path} is a file. Give --out a new or empty folder.")
        inside = {path.name for path in self.path.iterdir() if not path.name.startswith(".")}
        if self._private_is_ours():
            inside.discard("private")
        if published.is_model(self.model) or ("model" in inside and self._has_record()):
            inside.discard("model")
        # Logs and notes beside a run are left alone, but a run never moves into others' files.
        if inside & {"model", "private"} or (inside and not self._looks_begun()):
            raise RunError(
                f"{self.path} holds other files, and is not a run. Give --out a new or empty "
                "folder; --overwrite replaces only runs."
            )

    def _has_record(self) -> bool:
        return (self.private / _RECORD).exists() and self._private_is_ours()

    def _looks_begun(self) -> bool:
        return self._private_is_ours() or published.is_model(self.model)

    def _private_is_ours(self) -> bool:
        if not self.private.is_dir():
            return False
        names = {path.name.removesuffix(files.UNFINISHED) for path in self.private.iterdir()}
        # One name could be chance, but not two.
        return len(names & _OURS - {_LOCK}) > 1 or names <= {_LOCK, _SPLIT, "replaced"}

    def _acquire(self) -> None:
        if self._lock is not None:
            return
        # The operating system drops this lock when its process dies, so none is ever stale.
        lock = filelock.FileLock(self.private / _LOCK, mode=0o600)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(
                f"Another process is using {self.path}. Wait for it, or give another --out."
            ) from None
        self._lock = lock
        # What a killed process half wrote is removed unread.
        self._remove(lambda path: path.name.endswith(files.UNFINISHED))

    def _remove(self, wanted: Callable[[Path], bool]) -> None:
        for path in filter(wanted, list(self.private.iterdir())):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
