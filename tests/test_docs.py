"""The manual's samples run, and its links lead somewhere.

A block that cannot run is fenced as `python no-run`. A page that says "The samples continue" and
links to another page starts with that page's samples.
"""

import configparser
import os
import re
from pathlib import Path

import pytest

import torchest as te

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.M | re.S)
LINK = re.compile(r"\]\(([^)\s]+)\)")
CONTINUES = re.compile(r"The samples continue \[[^\]]+\]\(([^)#]+)")


def blocks(page, info):
    """The blocks fenced as `info`, padded so that a traceback gives the page's own lines."""
    text = page.read_text(encoding="utf-8")
    return [
        (str(page), "\n" * text.count("\n", 0, block.start(2)) + block[2])
        for block in FENCE.finditer(text)
        if block[1] == info
    ]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def samples(page):
    earlier = CONTINUES.search(prose(page))
    return (samples(page.parent / earlier[1]) if earlier else []) + blocks(page, "python")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.processes
@each([page for page in PAGES if blocks(page, "python")])
def test_samples_run(page, cluster, tmp_path):
    sources, folder = samples(page), tmp_path / "reader"
    folder.mkdir()

    def run():
        os.chdir(folder)
        namespace = {"__name__": "__main__"}
        for path, source in sources:
            exec(compile(source, path, "exec"), namespace)

    cluster().spawn("reader", run).result()


@each([page for page in PAGES if blocks(page, "python no-run")])
def test_samples_that_cannot_run_are_still_python(page):
    for path, source in blocks(page, "python no-run"):
        compile(source, path, "exec")


@each(PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in LINK.findall(prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and (
            not target.exists() or (anchor and anchor not in anchors(target))
        ):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    table = prose(PAGES[0]).partition("## Manual")[2]
    assert {ROOT / link for link in LINK.findall(table)} == set(PAGES[1:])


def test_every_public_exception_is_explained():
    errors = [name for name in te.__all__ if name.endswith("Error")]
    assert [name for name in errors if f"{name}`" not in prose(ROOT / "docs/errors.md")] == []


def test_every_extra_is_explained():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    listed = re.findall(r"^\| `(\w+)` \|", prose(ROOT / "docs/installation.md"), re.M)
    assert listed == list(setup["options.extras_require"])
