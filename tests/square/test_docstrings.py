import inspect
from importlib import import_module

import pytest


def public_parts(package):
    """Yield each function and class in a package's `__all__`, and each class's methods and properties."""
    for name in package.__all__:
        value = getattr(package, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            yield name, value
        for member in vars(value) if inspect.isclass(value) else ():
            part = getattr(value, member)
            if not member.startswith("_") and (inspect.isroutine(part) or isinstance(part, property)):
                yield f"{name}.{member}", part


@pytest.mark.parametrize(
    "package", ["square", "square.flows", "square.legacy", "projections.square", "projections.host"]
)
def test_each_public_name_has_a_docstring(package):
    parts = dict(public_parts(import_module(package)))
    assert parts
    assert [name for name, part in parts.items() if not part.__doc__] == []
