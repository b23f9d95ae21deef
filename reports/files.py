"""Writing files so that nothing already there is lost."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchconform.reports.errors import UsageError

RESULTS_FILE = "results.json"
PAGE_FILE = "index.html"
SUMMARY_FILE = "summary.md"
REGRESSIONS_FILE = "regressions.md"

# How each file of a report begins, in every version so far. A file that begins otherwise is someone else's.
_DIFF_OPENING = r"## .*\n\nFrom torch `"
_NIGHTLY_OPENING = rf"# `.*`: .*\n\n({_DIFF_OPENING}|This is|The index may)"
_OPENINGS = {
    RESULTS_FILE: r'\{\s*"format":\s*\d+,\s*"environment":\s*\{\s*("torch"|\})',
    PAGE_FILE: r'<!doctype html>\n(<.*>\n)*<link rel="icon" href="data:,">\n<title>[^<]* · torchconform</title>',
    SUMMARY_FILE: rf"{_DIFF_OPENING}|# The nightly did not run\n\n```|{_NIGHTLY_OPENING}",
    REGRESSIONS_FILE: _DIFF_OPENING,
}


def is_ours(path: Path) -> bool:
    """Whether torchconform wrote this file of a report."""
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        return bool(re.match(_OPENINGS[path.name], file.read(2**16)))
    return False


def check_folder(folder: Path, *names: str) -> None:
    """Raise `UsageError` unless files of these names can be written there, and would replace only our own."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write the report to {folder}: {nearest} is not a writable folder")
    for path in (folder / name for name in names):
        if os.path.exists(path) and not is_ours(path):
            raise UsageError(f"torchconform did not write {path}, and will not replace it: choose another folder")


@contextmanager
def writing_report(folder: Path, *names: str) -> Iterator[None]:
    """Hold the folder while these files are written."""
    check_folder(folder)
    with locked(folder):
        if RESULTS_FILE not in names and os.path.exists(folder / RESULTS_FILE):
            raise UsageError(f"{folder} holds the report of a run: give --report a folder of its own")
        check_folder(folder, *names)
        yield


def write_atomically(path: Path, chunks: Iterable[str]) -> None:
    """Replace the file's contents in one step, or leave it as it was. A link stays a link, and the mode is kept."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    with _writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make writers take turns. The folder itself is locked, since filelock would leave a file among the user's."""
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


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise UsageError(f"cannot write {path}: {error.filename} is a file, not a folder") from error
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
