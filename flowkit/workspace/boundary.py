"""Holding one attempt of a step to its file boundary.

The workspace is scanned before and after the attempt, and each file that differs needs an
explanation: the step's own declaration, or the claim of a step that ran beside it. A file with no
explanation counts against every step that was running, since nothing shows whose it is.
"""

import os
import stat
import time
import unicodedata
from contextlib import ExitStack

from msgspec import Struct

from flowkit.workspace.claims import Claimant, PathClaim
from flowkit.workspace.declarations import Files
from flowkit.workspace.errors import (
    BoundaryDefect,
    MissingDeclaredOutput,
    SurvivingDeclaredRemoval,
    UndeclaredWrite,
)
from flowkit.workspace.folder import Folder, Manifest
from flowkit.workspace.patterns import EVERYTHING
from flowkit.workspace.retention import Retention
from flowkit.workspace.snapshots import Snapshot, fingerprint
from journal.common.journal_files import is_journal
from journal.common.terminal import one_line

_CLOCK_TICK = 0.01
_TEMPORARY_FILE_SECONDS = 2.0


class Deviation(Struct, frozen=True):
    """One way in which a step departed from an `expected` boundary, under the code of the matching defect."""

    code: str
    paths: tuple[str, ...]


class Evidence(Struct, frozen=True):
    """What a successful attempt read and left: a fingerprint, and the id of a snapshot of its outputs.

    `uncacheable` says why the attempt cannot stand in for another, and is None if it can.
    """

    reads: str
    outputs: str
    deviations: tuple[Deviation, ...] = ()
    uncacheable: str | None = None


class Boundary(ExitStack):
    """Checks one attempt's files. Call `finish` if the attempt succeeds, and `close` in any case."""

    def __init__(self, folder: Folder, retention: Retention, files: Files, claim: PathClaim) -> None:
        super().__init__()
        self._folder = folder
        self._retention = retention
        self._files = files
        self._claim = self.enter_context(claim)
        try:
            self._read_stamps = self._stamps_of_reads()
            self._reads = folder.digests(files.read_set)
            self._before = self._scan()
        except BaseException:
            claim.close()
            raise
        # A file rewritten within one tick of its last change would keep its time, and look untouched.
        newest = max((status.st_mtime for status in self._before.values()), default=0)
        if 0 < (wait := newest + _CLOCK_TICK - time.time()) <= _CLOCK_TICK:
            time.sleep(wait)

    def finish(self) -> Evidence:
        """Check what the attempt did, and store its outputs. Departing from a hard boundary raises."""
        files = self._files
        with self._retention.blocking_sweeps():
            outputs = self._folder.manifest(files.write_set, keep=True)
            stored = self._retention.note_use(Snapshot(files.write_set, outputs).save(self._folder.blobs))
        present = {unicodedata.normalize("NFC", path) for path in outputs} | self._declared_journals()
        findings: dict[type[BoundaryDefect], list[str]] = {
            UndeclaredWrite: self._undeclared_changes(),
            MissingDeclaredOutput: [path for path in files.required_outputs if path not in present],
            SurvivingDeclaredRemoval: sorted(self._folder.scan(files.remove_set)),
        }
        defects = [defect(paths) for defect, paths in findings.items() if paths]
        if defects and files.mode == "hard":
            raise defects[0]
        return Evidence(
            reads=fingerprint(self._reads),
            outputs=stored,
            deviations=tuple(Deviation(defect.code, tuple(defect.paths)) for defect in defects),
            uncacheable=self._why_uncacheable(outputs),
        )

    def _scan(self) -> dict[str, os.stat_result]:
        found = self._folder.scan(EVERYTHING)
        return {path: status for path, status in found.items() if not stat.S_ISDIR(status.st_mode)}

    def _stamps_of_reads(self) -> dict[str, tuple[int, ...] | None]:
        found = self._folder.scan(self._files.read_set, follow_links=True)
        return {path: _stamp(status) for path, status in found.items() if stat.S_ISREG(status.st_mode)}

    def _declared_journals(self) -> set[str]:
        named = (entry for entry in (*self._files.reads, *self._files.writes) if isinstance(entry, str))
        return {path for path in named if is_journal((self._folder.root / path).resolve())}

    def _undeclared_changes(self) -> list[str]:
        before, after = self._before, self._scan()
        neighbours = self._claim.neighbours()  # After the scan, to include all whose changes it saw.
        declared = [self._files.change_set, *(neighbour.paths for neighbour in neighbours)]
        changed = [path for path in before | after if _stamp(before.get(path)) != _stamp(after.get(path))]
        unexplained = [path for path in changed if not any(path in paths for paths in declared)]
        if neighbours and unexplained:
            self._wait_for_temporary_files([path for path in unexplained if path not in before], neighbours)
            since_ns = min(neighbour.since_ns for neighbour in neighbours)
            unexplained = [path for path in unexplained if not self._was_temporary(path, since_ns)]
        return sorted(unexplained)

    def _wait_for_temporary_files(self, paths: list[str], neighbours: list[Claimant]) -> None:
        """Give running neighbours a moment: tools often write beside an output, and then rename."""
        deadline = time.monotonic() + _TEMPORARY_FILE_SECONDS
        while time.monotonic() < deadline and any(map(self._claim.is_open, neighbours)):
            if not any(os.path.lexists(self._folder.root / path) for path in paths):
                return
            time.sleep(_CLOCK_TICK)

    def _was_temporary(self, path: str, since_ns: int) -> bool:
        """Say whether a file came and went within the time of this step and its neighbours."""
        is_recent = path not in self._before or self._before[path].st_ctime_ns >= since_ns
        return is_recent and not os.path.lexists(self._folder.root / path)

    def _why_uncacheable(self, outputs: Manifest) -> str | None:
        if self._files.mode != "hard":
            return "its boundary is not hard"
        if journals := self._declared_journals():
            return one_line(f"{min(journals)} is a journal, which is neither measured nor kept")
        reads, own = self._folder.digests(self._files.read_set), self._files.change_set
        # A file that was rewritten with the same bytes may have been read when it was half written.
        stamps = self._stamps_of_reads()
        for path in sorted(reads | self._reads):
            before = self._reads.get(path), self._read_stamps.get(path)
            if (reads.get(path), stamps.get(path)) != before and path not in own:
                return one_line(f"{path} changed while the step was reading it")
        for neighbour in self._claim.neighbours():
            for path, entry in outputs.items():
                if entry.kind != "folder" and path in neighbour.paths:
                    return one_line(f"a step that ran beside it may also have written {path}")
            # A plain path that has gone is a defect, but nothing shows what a pattern should have matched.
            if pattern := self._files.write_set.starred_overlap(neighbour.paths):
                return one_line(f"a step that ran beside it may also have removed some of {pattern}")
        if untouched := self._untouched_matches():
            return one_line(f"{min(untouched)} matches its writes, but may be another step's output")
        return None

    def _untouched_matches(self) -> list[str]:
        """Return the files that only a write's star matches, and that the step neither read nor wrote.

        A hit would set them back to what they hold now, whoever has written them since.
        """
        named, trees = set(self._files.required_outputs), self._files.tree_set
        return [
            path
            for path, status in self._folder.scan(self._files.write_set).items()
            if _stamp(status) == _stamp(self._before.get(path))
            and not (path in self._reads or path in trees or unicodedata.normalize("NFC", path) in named)
        ]


def _stamp(status: os.stat_result | None) -> tuple[int, ...] | None:
    return status and (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)
