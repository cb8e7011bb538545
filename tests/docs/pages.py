"""The README and the pages under docs/, as code blocks, links and anchors."""

import collections
import dataclasses
import re
import textwrap

from tests.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


@dataclasses.dataclass
class Block:
    page: str
    line: int  # of the opening fence
    language: str
    text: str
    lead_in: str  # the paragraph before it

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        """The name of the file that it shows, from a first line such as `# model.py`."""
        named = re.match(r"(?:#|//) ([\w/-]+\.(?:py|toml|ya?ml|json))\b", self.text)
        return named and named[1]


def blocks(page, *languages):
    if page.parent.name == "api":  # signatures, and examples that test_docstrings.py runs
        return []
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            page.name,
            text.count("\n", 0, found.start()) + 1,
            found[2],
            textwrap.dedent(found[3]),
            text[: found.start()].rstrip().rpartition("\n\n")[2],
        )
        for found in FENCED.finditer(text)
        if found[2] in languages or not languages
    ]


def all_blocks(*languages):
    return [block for page in PAGES for block in blocks(page, *languages)]


def is_about(entry, block):
    page, words = entry
    return page == block.page and words in block.text


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)[^)]*\)", text) + re.findall(r'src="([^"]+)"', text)
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page):
    """As GitHub makes them from the headings."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        words = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1
