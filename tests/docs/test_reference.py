"""docs/reference.md has every public name, with its real signature.

Run this file as a script to renew the signatures, and to add a row to the last table for each new name.
"""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import onward

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
METHODS = [name for name, each in vars(onward.Trainer).items() if inspect.isfunction(each) and name[0] != "_"]
NAMES = [*onward.__all__, *(f"Trainer.{method}" for method in METHODS)]
NAME_TABLE = re.compile(r"^\| Name \| \|\n(?:\|.*\n)+", re.MULTILINE)
FIRST_CELL = re.compile(r"^\| `(([\w.]+)[^`]*)` \|", re.MULTILINE)


def parameters(name):
    found = inspect.signature(attrgetter(name)(onward)).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def written(name):
    value = attrgetter(name)(onward)
    if inspect.isclass(value) and (issubclass(value, Exception) or inspect.isabstract(value)):
        return name
    signature = str(inspect.Signature(parameters(name))).replace("'", '"')
    return name + re.sub(r"<.*?>", "...", signature)  # a default such as a function has no spelling


def rows(text):
    """The first cell and the name of each row."""
    return FIRST_CELL.findall("".join(NAME_TABLE.findall(text)))


def new_row(name):
    summary = inspect.getdoc(attrgetter(name)(onward)).splitlines()[0].removesuffix(".")
    mentions = {page.name: page.read_text("utf-8").count("`" + name) for page in PAGE.parent.glob("*.md")}
    return f"| `{name}` | [{summary}]({max(sorted(mentions), key=mentions.get)}) |\n"


def renewed(text):
    listed = {name for _, name in rows(text)}
    text += "".join(new_row(name) for name in NAMES if name not in listed)
    return NAME_TABLE.sub(lambda table: FIRST_CELL.sub(lambda cell: f"| `{written(cell[2])}` |", table[0]), text)


def test_every_public_name_has_one_row_with_its_signature():
    cells = [cell for cell, _ in rows(PAGE.read_text("utf-8"))]
    assert sorted(cells) == sorted(map(written, NAMES)), "run `python tests/docs/test_reference.py`"


@pytest.mark.parametrize("name", ["Trainer", "Trainer.fit"])
def test_every_argument_has_its_row(name):
    section = PAGE.read_text("utf-8").partition(f"### Arguments of `{name}`\n")[2].partition("\n#")[0]
    assert [cell for cell, _ in FIRST_CELL.findall(section)] == [each.name for each in parameters(name)]


def test_links_to_sections_find_their_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.name, page.parent / (target or page.name), anchor)
        for page in PAGE.parent.glob("*.md")
        for target, anchor in re.findall(r"\]\(([\w./-]+\.md|)#([^)]+)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page, target.name, anchor) for page, target, anchor in links if anchor not in anchors(target)] == []


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text("utf-8")), "utf-8")
