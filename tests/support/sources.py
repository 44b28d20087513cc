"""The product's source, for tests that must not overlook any part of it."""

from tools.harness.processes import ROOT


def sources():
    """Yield the name and the text of each module."""
    for package in map(ROOT.joinpath, ("journal", "projections", "flowkit", "square", "tools/journal_tools")):
        for path in package.rglob("*.py"):
            name = ".".join(path.with_suffix("").relative_to(package.parent).parts)
            yield name.removesuffix(".__init__"), path.read_text()
