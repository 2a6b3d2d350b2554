"""The README and the pages of the manual, and the code on them."""

import re
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page, language="python"):
    """A block that is marked `py` is a fragment, which does not run by itself."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(page, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in code_of(page):
        exec(compile(block, str(page), "exec"), vars(module))
    return module
