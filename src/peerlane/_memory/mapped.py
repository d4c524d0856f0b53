"""Files as buffers."""

import contextlib
import errno
import os
import sys
import threading
import time
import weakref
from pathlib import Path

from peerlane import _native
from peerlane._arguments import size_text
from peerlane._arrays.hazards import finish_transfers
from peerlane._devices.mapping import Mapping
from peerlane._errors import OutOfMemoryError, naming_limits
from peerlane._runtime import process

_LOOKS = 200  # for a shorter mapping to go, a millisecond apart

# The hazard tracker orders by address, so a file must have only one.
_by_inode: "weakref.WeakValueDictionary[tuple[int, int], Mapping]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


@naming_limits()
def map_file(nbytes: int, path: str | os.PathLike[str] | None) -> Mapping:
    """Maps the first `nbytes` of a file, which is made or lengthened, sparsely, if need be."""
    if path is None:
        return _map(_open_temporary(), nbytes, "a temporary file")
    file = Path(os.fsdecode(path))
    with _lock:
        try:
            fd = os.open(file, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return _map_existing(file, nbytes)
        try:
            mapping = _map(fd, nbytes, str(file))
        except BaseException:
            file.unlink()
            raise
        _by_inode[_inode(os.fstat(fd))] = mapping
    _sync_folder(file.parent)
    return mapping


def _map_existing(file: Path, nbytes: int) -> Mapping:
    if not file.is_file():
        raise ValueError(f"cannot map {file}: it is not a regular file")
    status = file.stat()
    for _ in range(_LOOKS):
        if nbytes <= getattr(_by_inode.get(_inode(status)), "size", nbytes):
            break
        finish_transfers()  # they may be all that holds the shorter mapping
        time.sleep(1e-3)  # and another thread may be the one that drops their arrays
    mapping = _by_inode.get(_inode(status))
    if mapping is None:
        writable = os.access(file, os.W_OK) or status.st_size < nbytes
        fd = os.open(file, os.O_RDWR if writable else os.O_RDONLY)
        mapping = _by_inode[_inode(status)] = _map(fd, nbytes, str(file), writable=writable)
    elif nbytes > min(mapping.size, status.st_size):
        raise ValueError(
            f"cannot map {size_text(nbytes)} of {file} while other buffers map it at "
            f"{size_text(min(mapping.size, status.st_size))}; close them first"
        )
    return mapping


def _map(fd: int, nbytes: int, name: str, *, writable: bool = True) -> Mapping:
    """Takes over `fd`, also if it fails."""
    status, disk = os.fstat(fd), os.fstatvfs(fd)
    problem = f"cannot map {size_text(nbytes)} of {name}"
    # Only a file that has to grow is a new claim on the disk.
    needed = nbytes - status.st_blocks * 512 if nbytes > status.st_size else 0
    free = disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize
    if needed > free:
        os.close(fd)
        raise OutOfMemoryError(
            f"{problem}: its disk has {size_text(free)} free; make room, or choose another path"
        )
    try:
        mapping = Mapping(fd, nbytes, writable=writable)
        if nbytes > status.st_size:
            os.ftruncate(fd, nbytes)
    except OSError as error:
        if error.errno not in (errno.ENOMEM, errno.EFBIG, errno.ENOSPC, errno.EDQUOT):
            raise
        raise OutOfMemoryError(f"{problem}: {error.strerror}; see ulimit -a") from None
    weakref.finalize(mapping, _native.forget, mapping.address, nbytes).atexit = False
    return mapping


def _open_temporary() -> int:
    import tempfile  # too slow for `import peerlane`

    # /tmp is often memory.
    on_disk = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
    with tempfile.TemporaryFile(dir=os.environ.get("TMPDIR") or on_disk) as file:
        return os.dup(file.fileno())


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _sync_folder(folder: Path) -> None:
    """Makes a new file's name durable, so that `flush` has only its contents to see to."""
    with contextlib.suppress(OSError):  # not every file system can
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


process.on(process.InChild.MODULES, _renew_lock)
