"""The code in the README and the manual runs, and the manual has no dead link or missing name."""

import re

import pytest

import onward
from tests.support.pages import PAGES, ROOT, code_of, run

TERMS = [
    *("gradient accumulation", "gradient clipping", "early stopping", "multi-GPU", "learning rate", "mixed precision"),
    *("truncated backpropagation", "callback", "logger", "inference", "EMA", "SWA", "reproducibility", "LoRA", "OOM"),
]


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


def test_every_page_is_in_the_contents_and_in_the_navigation_of_the_site():
    contents = (ROOT / "docs" / "index.md").read_text("utf-8")
    navigation = (ROOT / "docs" / "site" / "zensical.toml").read_text("utf-8")
    names = {page.name for page in PAGES[1:]}
    assert set(re.findall(r"\]\(([\w-]+\.md)", contents)) == names - {"index.md"}
    assert set(re.findall(r'"docs/([\w-]+\.md)"', navigation)) == names


def test_the_terms_that_people_search_for_are_in_headings():
    pages = [page.read_text("utf-8") for page in PAGES if page.name != "reference.md"]
    prose = re.sub(r"```.*?```", "", "".join(pages), flags=re.DOTALL)
    assert [term for term in TERMS if not re.search(rf"^#+ .*\b{term}", prose, re.MULTILINE | re.IGNORECASE)] == []


def test_every_public_name_is_on_a_page_besides_the_reference():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "reference.md")
    assert [name for name in onward.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
