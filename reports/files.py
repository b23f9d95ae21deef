"""Writing a report's files so that nothing already there is lost."""

import fcntl
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchconform.reports.errors import UsageError

RESULTS_FILE = "results.json"
PAGE_FILE = "index.html"


def write_atomically(path: Path, chunks: Iterable[str]) -> None:
    """Replace the file in one step, or leave it as it was."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make writers take turns, so that the files in a folder come from the same run."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        # NFS cannot lock a folder. Each file is still replaced whole there.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def refuse_run_folder(folder: Path) -> None:
    """Keep a diff or a history from replacing the page of a run."""
    if os.path.exists(folder / RESULTS_FILE):
        raise UsageError(f"{folder} holds the report of a run: give --report a folder of its own")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise UsageError(f"cannot write {path}: {error.filename} is a file, not a folder") from error
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
