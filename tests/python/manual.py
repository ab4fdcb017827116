"""The pages of the manual, their fenced blocks, and the commands in those."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = "benchmarks cmake deploy docs examples include libs python scripts src tests tools"
PAGES = [
    ROOT / "README.md",
    *(page for folder in FOLDERS.split() for page in sorted((ROOT / folder).rglob("*.md"))),
]
ENGINES = {"vllm": "vllm serve ", "sglang": "python -m sglang.launch_server "}
_FENCE = re.compile(r"^[ >]*(`{3,}|~{3,}) *(\S*).*\n((?s:.*?))^[ >]*\1 *$", re.MULTILINE)
_VARIABLES = re.compile(r"(\w+=(\"[^\"]*\"|\S*)\s+)*")


@dataclass(frozen=True)
class Block:
    language: str
    text: str


@dataclass(frozen=True)
class Command:
    text: str
    shown: list[str]  # The lines of output that the page shows.

    @property
    def program(self):
        """The command on one line, without the variables that are set for it."""
        line = " ".join(self.text.replace("\\\n", " ").split())
        return line[_VARIABLES.match(line).end() :]

    @property
    def words(self):
        return shlex.split(self.program, comments=True)

    @property
    def variables(self):
        return dict(word.split("=", 1) for word in shlex.split(_VARIABLES.match(self.text)[0]))


def name_of(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return _FENCE.sub("", page.read_text())


def blocks(page):
    found = _FENCE.findall(page.read_text())
    return [Block(language, textwrap.dedent(text)) for _, language, text in found]


def _is_whole(text):
    try:
        shlex.split(text, comments=True)
    except ValueError:
        return False
    return not text.endswith("\\")


def commands(block):
    """None, unless the block is `sh` or `console`."""
    found, lines = [], iter(block.text.splitlines() if block.language in ("sh", "console") else [])
    for line in lines:
        if block.language == "console" and not line.startswith("$ "):
            found[-1].shown.append(line)
        elif line.strip() and not line.startswith("#"):
            text = line.removeprefix("$ ")
            while not _is_whole(text):
                text += "\n" + next(lines)
            found.append(Command(text, []))
    return found


def commands_of(page):
    return [command for block in blocks(page) for command in commands(block)]


def engine_commands(engine):
    """Each way in which some page starts that engine, once."""
    found = (each for page in PAGES for each in commands_of(page))
    starts = (each for each in found if each.program.startswith(ENGINES[engine]))
    return list({str((each.variables, each.words)): each for each in starts}.values())


def options_table(page):
    """The names in the first column of the page's table of options."""
    table = (ROOT / "docs" / page).read_text().split("| Option |")[1].split("\n\n")[0]
    cells = "".join(row.split("|")[1] for row in table.splitlines()[2:])
    return set(re.findall("`(.*?)`", cells))
