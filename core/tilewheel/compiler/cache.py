"""Files on disk, found by a digest of all that went into them.

An entry appears by a rename and is checked against its own digest when read. So builds may share the cache or be
killed at any point, and a damaged entry is simply made again. One that nothing has used for a month is deleted.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tilewheel.errors import ConfigError

_DAY = 24 * 3600
_KEPT_SECONDS = 30 * _DAY


def digest(*parts: object) -> str:
    """Of bytes, and of the `repr` of anything else."""
    total = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()[:32]


def folder() -> Path:
    if chosen := os.environ.get("TILEWHEEL_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tilewheel"


def find(key: str, suffix: str) -> Path | None:
    path = _path(key, suffix)
    try:
        if digest(path.read_bytes()).encode() != _seal(path).read_bytes():
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):  # A cache that may only be read still serves.
        os.utime(path)
        os.utime(_seal(path))
    return path


def fetch(key: str, suffix: str, make: Callable[[], bytes]) -> Path:
    """The entry's file, made now if the cache has no sound one."""
    if path := find(key, suffix):
        return path
    path, data = _path(key, suffix), make()
    try:
        _write_whole(path, data)
        _write_whole(_seal(path), digest(data).encode())
    except OSError as error:
        raise ConfigError(
            f"cannot write to the cache {folder()}: {error.strerror}",
            hint="make room there, or set TILEWHEEL_CACHE_DIR to another folder",
        ) from error
    with contextlib.suppress(OSError):  # Another build may be at it too.
        _evict()
    return path


def _evict() -> None:
    """At most once a day. It takes what killed builds left half written, too."""
    mark, now = folder() / "entries" / "evicted", time.time()
    if mark.exists() and now - mark.stat().st_mtime < _DAY:
        return
    mark.touch()
    for path in mark.parent.glob("[0-9a-f][0-9a-f]/*"):
        if now - path.lstat().st_mtime > _KEPT_SECONDS:
            _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
        draft = Path(scratch, "draft")
        draft.write_bytes(data)
        if path.is_dir():
            _remove(path)
        draft.replace(path)


def _path(key: str, suffix: str) -> Path:
    return folder() / "entries" / key[:2] / f"{key}{suffix}"


def _seal(path: Path) -> Path:
    return path.with_name(f"{path.name}.digest")
