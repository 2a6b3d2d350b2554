"""Builds the manual as a site in build/manual/site, and fails on a broken link or anchor.

The pages link to examples and source files, which a site would lack. So this gathers the README and all that its links
lead to, makes a page of each file or folder that is not Markdown, and runs Zensical on the result.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "manual"
PAGES = BUILD / "pages"

CODE_OR_LINK = re.compile(r"^```.*?^```|\]\((?P<target>[^):#\s]+)(?=[#)])", re.DOTALL | re.MULTILINE)
SHOWN_AS_THEY_ARE = {".md", ".png"}
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"


def in_site(path: Path) -> Path:
    name = path.name if path.suffix in SHOWN_AS_THEY_ARE else f"{path.name}.md"
    return PAGES / path.relative_to(ROOT).with_name(name)


def source_page(path: Path) -> str:
    if path.is_dir():
        language, text = "text", "\n".join(sorted(each.name for each in path.glob("[!._]*")))
    else:
        language, text = path.suffix.removeprefix("."), path.read_text("utf-8").rstrip()
    return f"{UNSEARCHED}# `{path.relative_to(ROOT)}`\n\n````{language}\n{text}\n````\n"


def gather(path: Path) -> None:
    """Puts a file into the site, and whatever it links to."""

    def follow(match: re.Match[str]) -> str:
        if match["target"] is None:
            return match[0]
        target = (path.parent / match["target"]).resolve()
        if not target.exists():
            sys.exit(f"{path.relative_to(ROOT)} links to {match['target']}, which does not exist")
        gather(target)
        return match[0] if target.suffix in SHOWN_AS_THEY_ARE else match[0].rstrip("/") + ".md"

    page = in_site(path)
    if page.exists():
        return
    page.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in SHOWN_AS_THEY_ARE:
        shutil.copyfile(path, page)
    else:
        page.write_text(source_page(path), "utf-8")
    if path.suffix == ".md":
        page.write_text(CODE_OR_LINK.sub(follow, path.read_text("utf-8")), "utf-8")


def main() -> None:
    shutil.rmtree(BUILD, ignore_errors=True)
    gather(ROOT / "README.md")
    shutil.copy(HERE / "zensical.toml", BUILD)
    shutil.copy(HERE / "style.css", PAGES)
    if status := subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=BUILD).returncode:
        sys.exit(status)
    print("To read it: python3 -m http.server --bind 127.0.0.1 --directory build/manual/site")


if __name__ == "__main__":
    main()
