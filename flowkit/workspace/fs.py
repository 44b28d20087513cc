"""The guarded file service.

A path is resolved, the place that it leads to is checked, and that place is then reached one folder at
a time without following links. So a link that appears after the check makes the call fail, and cannot
send it somewhere else.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO, TextIOWrapper
from pathlib import Path

from flowkit.workspace.async_methods import in_thread
from flowkit.workspace.blobs import draft_name
from flowkit.workspace.guard import Guard, StrPath
from journal.common.journal_files import belongs_to_journal

# O_PATH, where there is one, passes through a folder that may be entered but not listed.
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class FileSystem:
    """Files, under `fs:read` and `fs:write`. Each method has an `a`-prefixed twin.

    A relative path starts at the workspace.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def read_bytes(self, path: StrPath) -> bytes:
        """Return a file's contents."""
        real = self._guard.resolve(path)
        self._guard.require_file("read", real, alias=path)

        with _open_folder(real.parent, real) as parent:

            def opener(name: str, flags: int) -> int:
                return os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent)

            with open(real.name, "rb", opener=opener) as file:
                return file.read()

    def read_text(self, path: StrPath, encoding: str = "utf-8-sig") -> str:
        """Return a file's text, less any byte order mark, with every line ending as a newline."""
        return TextIOWrapper(BytesIO(self.read_bytes(path)), encoding).read()

    def write_bytes(self, path: StrPath, data: bytes) -> None:
        """Replace a file in one step, keeping its mode and making any folders that it needs."""
        real = self._guard.resolve(path)
        self._guard.require_file("write", real)
        with _open_folder(real.parent, real, make=True) as parent:
            draft = draft_name()
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    with suppress(FileNotFoundError):
                        os.fchmod(descriptor, stat.S_IMODE(os.lstat(real.name, dir_fd=parent).st_mode))
                    file.write(data)
                    file.flush()
                    os.fsync(descriptor)
                os.replace(draft, real.name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=parent)

    def write_text(self, path: StrPath, text: str, encoding: str = "utf-8") -> None:
        """Replace a file with text, as `write_bytes` does."""
        self.write_bytes(path, text.encode(encoding))

    def exists(self, path: StrPath) -> bool:
        """Say whether anything is at a path."""
        real = self._guard.resolve(path)
        self._guard.require_file("read", real, folder=not real.is_file(), alias=path)
        return real.exists()

    def listdir(self, path: StrPath = ".") -> list[str]:
        """Return the names in a folder, sorted, but for a journal's."""
        real = self._guard.resolve(path)
        self._guard.require_file("read", real, folder=True, alias=path)
        with _open_folder(real, real) as folder:
            descriptor = os.open(".", os.O_RDONLY, dir_fd=folder)
            try:
                names = os.listdir(descriptor)  # noqa: PTH208 (a descriptor is no path)
            finally:
                os.close(descriptor)
        return sorted(name for name in names if not belongs_to_journal(real / name))

    def mkdir(self, path: StrPath) -> None:
        """Make a folder, and those above it, if they are missing."""
        real = self._guard.resolve(path)
        self._guard.require_file("write", real, folder=True)
        with _open_folder(real, real, make=True):
            pass

    def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Remove a file, a link or an empty folder, if it is there. `recursive` empties a folder first."""
        real = self._guard.resolve(path, follow_last=False)
        for each in _with_contents(real) if recursive else [real]:
            self._guard.require_file("write", each, folder=_is_folder(each) or not os.path.lexists(each))
        with suppress(FileNotFoundError), _open_folder(real.parent, real) as parent:
            if not _is_folder(real):
                os.unlink(real.name, dir_fd=parent)
            elif recursive:
                shutil.rmtree(real.name, dir_fd=parent)
            else:
                os.rmdir(real.name, dir_fd=parent)

    def rename(self, source: StrPath, target: StrPath) -> None:
        """Move a file, link or folder. That reads and writes the source, and writes the target."""
        old, new = (self._guard.resolve(path, follow_last=False) for path in (source, target))
        for each in _with_contents(old):
            self._guard.require_file("read", each, folder=_is_folder(each))
            self._guard.require_file("write", each, folder=_is_folder(each))
            self._guard.require_file("write", new / each.relative_to(old), folder=_is_folder(each))
        with (
            _open_folder(old.parent, old) as old_parent,
            _open_folder(new.parent, old, make=True) as new_parent,
        ):
            os.replace(old.name, new.name, src_dir_fd=old_parent, dst_dir_fd=new_parent)

    aread_bytes = in_thread(read_bytes)
    aread_text = in_thread(read_text)
    awrite_bytes = in_thread(write_bytes)
    awrite_text = in_thread(write_text)
    aexists = in_thread(exists)
    alistdir = in_thread(listdir)
    amkdir = in_thread(mkdir)
    aremove = in_thread(remove)
    arename = in_thread(rename)


@contextmanager
def _open_folder(folder: Path, subject: Path, *, make: bool = False) -> Iterator[int]:
    """Open a resolved folder. An error, here or in the block, names `subject` rather than one segment."""
    descriptor = os.open("/", _PASS_THROUGH)
    try:
        for name in folder.parts[1:]:
            if make and not os.access(name, os.F_OK, dir_fd=descriptor):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            descriptor, outer = os.open(name, _PASS_THROUGH, dir_fd=descriptor), descriptor
            os.close(outer)
        yield descriptor
    except OSError as error:
        error.filename = str(subject)
        raise
    finally:
        os.close(descriptor)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _with_contents(path: Path) -> Iterator[Path]:
    yield path
    if _is_folder(path):
        for folder, folders, files in os.walk(path):
            yield from (Path(folder, name) for name in folders + files)
