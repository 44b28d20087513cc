"""What newcomers are told: the guide that every square has, and a template's on top of it."""

from projections.square.model import Context
from square.errors import invalid, quoted
from square.limits import check_text, tidy

TEMPLATES = ("architect", "brainstorm")


def compose(markdown: str, template: str | None) -> Context:
    """Return a new square's context: the builder's text, and the guides."""
    from importlib.resources import files  # Slow to import, and only a build needs it.

    check_text(markdown, "the context")
    if not tidy(markdown):
        raise invalid("the context is blank: say in a line or more what this square is for")
    if template is not None and template not in TEMPLATES:
        raise invalid(f"there is no template {quoted(template)}: choose {' or '.join(TEMPLATES)}")
    names = ["participant"] if template is None else ["participant", template]
    guides = "\n\n".join(tidy((files(__name__) / f"{name}.md").read_text("utf-8")) for name in names)
    return Context(tuple(tidy(markdown).split("\n")), tuple(guides.split("\n")))
