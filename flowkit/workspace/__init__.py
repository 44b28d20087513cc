"""What steps use outside the journal: file boundaries, snapshots, cached outputs and guarded services."""

from flowkit.workspace.declarations import CacheEnvironment, CachePolicy, Filegroup, Files, Glob, Tree
from flowkit.workspace.errors import (
    BoundaryDefect,
    CacheConflict,
    CacheCorruptionDetected,
    CapabilityDenied,
    CommandFailed,
    CommandTimedOut,
    MissingDeclaredOutput,
    RedirectRefused,
    ResponseTooLarge,
    RestoreFailed,
    SnapshotBoundaryRequired,
    SurvivingDeclaredRemoval,
    UndeclaredWrite,
    WorkspaceFailed,
)
from flowkit.workspace.retention import Swept
from flowkit.workspace.workspace import Workspace

__all__ = [
    "BoundaryDefect",
    "CacheConflict",
    "CacheCorruptionDetected",
    "CacheEnvironment",
    "CachePolicy",
    "CapabilityDenied",
    "CommandFailed",
    "CommandTimedOut",
    "Filegroup",
    "Files",
    "Glob",
    "MissingDeclaredOutput",
    "RedirectRefused",
    "ResponseTooLarge",
    "RestoreFailed",
    "SnapshotBoundaryRequired",
    "SurvivingDeclaredRemoval",
    "Swept",
    "Tree",
    "UndeclaredWrite",
    "Workspace",
    "WorkspaceFailed",
]
