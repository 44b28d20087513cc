"""Where steps touch the world: file boundaries, snapshots, cached outputs and guarded services."""

from flowkit.workspace.boundary import Evidence
from flowkit.workspace.declarations import CacheEnvironment, CachePolicy, Filegroup, Files, Glob, Tree
from flowkit.workspace.errors import (
    BoundaryDefect,
    CacheCorruptionDetected,
    CapabilityDenied,
    CommandFailed,
    CommandTimedOut,
    MissingDeclaredOutput,
    RestoreFailed,
    SnapshotBoundaryRequired,
    SurvivingDeclaredRemoval,
    UndeclaredWrite,
)
from flowkit.workspace.retention import Swept
from flowkit.workspace.services import Services
from flowkit.workspace.workspace import Workspace

__all__ = [
    "BoundaryDefect",
    "CacheCorruptionDetected",
    "CacheEnvironment",
    "CachePolicy",
    "CapabilityDenied",
    "CommandFailed",
    "CommandTimedOut",
    "Evidence",
    "Filegroup",
    "Files",
    "Glob",
    "MissingDeclaredOutput",
    "RestoreFailed",
    "Services",
    "SnapshotBoundaryRequired",
    "SurvivingDeclaredRemoval",
    "Swept",
    "Tree",
    "UndeclaredWrite",
    "Workspace",
]
