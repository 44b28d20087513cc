"""Build a small site, doing only the work that a change has made necessary.

    python incremental_build.py FOLDER

The first run puts some pages in FOLDER/pages. Edit one, or delete FOLDER/site, and run it again.
"""

import html
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from flowkit import Engine, Files, Node, action, each, flow, step

SAMPLES = {
    "welcome": "Welcome\n\nThis site is built a page at a time.\n",
    "cache": "The cache\n\nA page is rendered again only when its source has changed.\n",
    "outputs": "Outputs\n\nA page that was deleted comes back from the store.\n",
}


def document(title: str, body: str) -> str:
    return f"<!doctype html>\n<title>{html.escape(title)}</title>\n<h1>{html.escape(title)}</h1>\n{body}\n"


@action
def list_pages() -> list[str]:
    return [name.removesuffix(".txt") for name in step().fs.listdir("pages") if name.endswith(".txt")]


@action(
    cache=True,
    files=lambda page: Files(reads=[f"pages/{page}.txt"], writes=[f"site/pages/{page}.html"]),
)
def render(page: str) -> str:
    """Write one page, and return its title."""
    title, *paragraphs = step().fs.read_text(f"pages/{page}.txt").strip().split("\n\n")
    body = "\n".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs)
    step().fs.write_text(f"site/pages/{page}.html", document(title, body))
    return title


# It is given titles and not pages, so an edit to a page's body stops short of it.
@action(cache=True, files=Files(writes=["site/index.html"]))
def write_index(pages: list[str], titles: list[str]) -> None:
    links = (
        f'<li><a href="pages/{quote(page)}.html">{html.escape(title)}</a></li>'
        for page, title in zip(pages, titles, strict=True)
    )
    step().fs.write_text("site/index.html", document("Contents", f"<ul>{''.join(links)}</ul>"))


@flow(capabilities=["fs:read:pages/**", "fs:write:site/**"])
def build() -> Node[None]:
    pages = list_pages().output
    return write_index(pages, each(pages, render, concurrency=4).output)


def main(folder: Path) -> None:
    if not (folder / "pages").exists():
        (folder / "pages").mkdir(parents=True)
        for page, text in SAMPLES.items():
            (folder / "pages" / f"{page}.txt").write_text(text)
    with Engine(folder / "build.journal", workspace=folder) as engine:
        run = engine.start(build())
        run.result()
        tally = Counter((each.action, each.cached) for each in run.steps())
    for name in (render.name, write_index.name):
        print(f"{name}: {tally[name, False]} ran, {tally[name, True]} from the cache")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
