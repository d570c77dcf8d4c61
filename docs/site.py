"""MkDocs hooks, which add the pages at the root, the API reference, and a page for each linked file outside docs/."""

import os
import re
from itertools import groupby
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
MOVED = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
}
LINK = re.compile(r"(?<=]\()(?!\w+:|#)([^)#\s]+)")


def address(path):
    """Where a file or a folder of the repository is in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return MOVED.get(path) or f"source/{path.relative_to(ROOT).as_posix()}.md"


def text_of(path):
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith("_"))
        return title + "".join(f"- [{name}]({path.name}/{name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    return text if path.suffix == ".md" else f"{title}````{path.suffix[1:]}\n{text}````\n"


def api_reference():
    """Each public name, with the members that tests/api/surface.txt lists."""
    lines = (ROOT / "tests/api/surface.txt").read_text(encoding="utf-8").partition("\n\n")[0].splitlines()
    entries, page = {}, ["# API reference"]
    for line in lines:
        if found := re.fullmatch(r"(rlpipe[\w.]+)(\(.*)?", line):
            members = entries.setdefault(found[1], {})
        elif found := re.match(r" +\.(\w+)", line):
            members[found[1]] = None
    for module, names in groupby(
        sorted(entries, key=lambda name: name.rpartition(".")), lambda x: x.rpartition(".")[0]
    ):
        page.append(f"## {module}")
        for name in names:
            options = f"{{heading_level: 3, inherited_members: true, members: {list(entries[name])}}}"
            page.append(f"::: {name}\n    options: {options}")
    return "\n\n".join(page)


def on_files(files, config):
    """A link to a path that does not exist gets no page, and so fails the strict build."""
    pending, done = [*MOVED, *DOCS.glob("*.md")], set()

    def relink(link):
        target = (path.parent / link[0]).resolve()
        if target.exists() and (target.suffix == ".md" or not target.is_relative_to(DOCS)):
            pending.append(target)
        return os.path.relpath(address(target), Path(address(path)).parent)

    while pending:
        if (path := pending.pop()) not in done:
            done.add(path)
            text = LINK.sub(relink, text_of(path)) if path.is_dir() or path.suffix == ".md" else text_of(path)
            if present := files.get_file_from_path(address(path)):
                files.remove(present)
            files.append(File.generated(config, address(path), content=text))
    files.append(File.generated(config, "api.md", content=api_reference()))
