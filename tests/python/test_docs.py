"""Holds the manual to the code."""

import pathlib
import re

import pytest
import write_docs

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page):
    exec("\n".join(blocks_of(page, "python")), {})


def test_the_cpp_example_is_the_one_that_ctest_runs():
    assert [block for page in PAGES for block in blocks_of(page, "cpp")] == [
        (ROOT / "examples/cpp/pool_cpu.cpp").read_text()
    ]


def test_the_written_pages_are_current():
    assert [path.name for path, text in write_docs.pages().items() if path.read_text() != text] == [], "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for path, section in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
    named = re.findall(r"`((?:src|scripts|tests|examples|bench)/[a-z_0-9/.]+)`", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_environment_variable_is_in_the_table():
    sources = [
        path
        for folder in ("src", "python", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".h", ".cpp", ".cu")
    ]
    read = {name for path in sources for name in re.findall(r'"(MILLPOND_[A-Z_]+)"', path.read_text())}
    listed = re.findall(r"^\| `(MILLPOND_[A-Z_]+)", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    assert read == {*listed, "MILLPOND_BUILD"}  # The Makefile sets the last.
