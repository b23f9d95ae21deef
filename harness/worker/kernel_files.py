"""Noticing a damaged file in the kernel cache, so that it is built again and no subject is blamed for it.

Inductor trusts any file that exists, and a run that is killed can leave half of one.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from filelock import FileLock

from torchconform.reports.files import write_atomically

# Reading the precompiled header takes a tenth of a second, so a file this large is trusted while its time stands.
_LARGE = 2**24


def check_cached_files(codecache: Any) -> None:
    write, compile_ = codecache.write, getattr(codecache, "_worker_compile_cpp", None)

    def write_source(content: str | bytes, *arguments: Any, **options: Any) -> tuple[str, str]:
        key, path = write(content, *arguments, **options)
        # The key ignores white space at the ends.
        if Path(path).read_bytes().strip() != (content.encode() if isinstance(content, str) else content).strip():
            codecache.write_atomic(path, content)
        return key, path

    def compile_kernel(lock: str, builders: Any) -> None:
        targets = [Path(builder.get_target_file_path()) for builder in builders]
        with FileLock(f"{lock}.check"):
            damaged = [target for target in targets if not is_intact(target)]
            for target in damaged:
                target.unlink(missing_ok=True)
            compile_(lock, builders)  # type: ignore[misc]
            for target in filter(Path.exists, damaged):
                write_atomically(_seal_of(target), [json.dumps([_stamp(target), zlib.crc32(target.read_bytes())])])

    codecache.write = write_source
    if compile_:
        codecache._worker_compile_cpp = compile_kernel


def is_intact(file: Path) -> bool:
    try:
        stamp, checksum = json.loads(_seal_of(file).read_bytes())
        return (file.stat().st_size > _LARGE and stamp == _stamp(file)) or checksum == zlib.crc32(file.read_bytes())
    except OSError, ValueError, TypeError:
        return False


def _stamp(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]


def _seal_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.seal")
