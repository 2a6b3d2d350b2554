"""The code in the README and the manual runs, and the manual has no dead link or missing name."""

import re
import sys
import types
from pathlib import Path

import pytest

import onward

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(page, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in code_of(page):
        exec(compile(block, str(page), "exec"), vars(module))
    return module


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, monkeypatch)


def test_the_readme_example_learns_and_is_done_the_second_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (run(PAGES[0], monkeypatch).result for _ in range(2))
    assert first.best.score > 0.9
    assert second == first


def test_links_lead_somewhere():
    prose = {page: re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL) for page in PAGES}
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):#]+)[^):]*\)", prose[page])]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
    assert {page.name for page in PAGES[1:]} <= {Path(link).name for page, link in links if page == PAGES[0]}


def test_every_public_name_is_on_a_page_besides_the_reference():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "reference.md")
    assert [name for name in onward.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
