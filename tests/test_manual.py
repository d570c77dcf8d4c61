"""The README and docs/ hold up: their code runs, their links resolve and their commands parse."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rlpipe.config.loading import presets
from tests.api.surface import commands

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
COMMAND = re.compile(r"(?:^\s*(?:\w*\$\s+)?(?:\w+=\S+ )*(?:\S*/)?| -m )rlpipe +(\w.*)")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def python_of(page):
    """Its `python` blocks as one program, with the page's line numbers. A `py` block is a fragment."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def commands_of(page):
    """The words after each `rlpipe`, and whether they are a whole command rather than a mention in a sentence."""
    blocks = [code for language, code in FENCED.findall(page.read_text(encoding="utf-8")) if language[:2] != "py"]
    prose = prose_of(page)
    whole = "\n".join([*blocks, *re.findall(r"(?m)^    .*", prose)]).replace("\\\n", " ").splitlines()
    mentions = [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose)]
    for line in [*whole, *mentions]:
        if found := COMMAND.search(line):
            text = re.split(r" (?:[|>]|&&)", found[1])[0]
            text = re.sub(r"\[(--[^]]*|[A-Z]+)]", r"\1", text).replace("...", "")  # as in a synopsis
            yield ["1" if word == "N" else word for word in shlex.split(text, comments=True)], line in whole


@pytest.mark.slow
@each([page for page in PAGES if python_of(page)])
def test_the_python_blocks_run_in_order(page):
    script = Path(f"page_{page.stem}.py")
    script.write_text(python_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@each(PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@each(PAGES)
def test_the_commands_parse_and_name_real_presets(page):
    for (name, *words), is_whole in commands_of(page):
        parser = commands()[name]
        for action in parser._actions:
            action.required &= is_whole
        if not is_whole and words and words[-1].startswith("--"):  # a sentence may name a flag without its value
            assert words.pop() in parser._option_string_actions
        try:
            config = getattr(parser.parse_args(words), "config", None) or ""
        except SystemExit:
            pytest.fail(f"rlpipe {name} {shlex.join(words)} does not parse")
        for each_one in config if isinstance(config, list) else [config]:
            assert each_one in presets() or not re.fullmatch(r"[a-z0-9_]+", each_one)


@each(PAGES)
def test_an_install_command_gives_a_path_since_rlpipe_is_not_on_pypi(page):
    assert not re.search(r"pip install ['\"]?rlpipe\b(?! ?(\[[^]]*] ?)?@)", page.read_text(encoding="utf-8"))
