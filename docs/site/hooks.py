"""MkDocs hooks that let the same Markdown serve a forge and the site."""

import html
import logging
import os
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"\]\((\.\./[^)#]+)\)")
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
FIRST_COMMENT = re.compile(r"\A<!--.*?-->\s*")  # which would hide a page's title from MkDocs


def outside_docs(link, page):
    """The file that a link leads to, if the site would not have it."""
    target = Path(page.abs_src_path).parent.joinpath(link).resolve()
    is_outside = target.is_file() and not target.is_relative_to(ROOT / "docs")
    return target.relative_to(ROOT) if is_outside else None


def on_files(files, config):
    """Give each linked file of the repository, such as an example, a page that shows it."""
    linked = {
        outside_docs(link, page)
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
    }
    for path in sorted(linked - {None}):
        text = (ROOT / path).read_text(encoding="utf-8")
        content = "---\nsearch: {exclude: true}\n---\n"
        content += f"# `{path.as_posix()}`\n\n````{path.suffix[1:]}\n{text}````\n"
        uri, hidden = f"source/{path.as_posix()}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, uri, content=content, inclusion=hidden))


def on_page_markdown(markdown, page, **_):
    def to_source_page(found):
        if not (path := outside_docs(found[1], page.file)):
            return found[0]
        source = os.path.relpath(f"source/{path}.md", Path(page.file.src_uri).parent)
        return f"]({Path(source).as_posix()})"

    if page.file.generated_by:
        return markdown
    return LINK.sub(to_source_page, FIRST_COMMENT.sub("", markdown))


def on_page_content(content, page, **_):
    """Browsers draw MathML themselves, so equations need no script and no network."""

    def to_mathml(found):
        # Forges know `aligned`, and the converter only `array`.
        latex = html.unescape(found[2]).replace(r"\begin{aligned}", r"\begin{array}{rl}")
        latex = latex.replace(r"\end{aligned}", r"\end{array}")
        mathml = convert(latex, display="block" if found[1] == "div" else "inline")
        if re.search(r"<mi>(&|\\\w+)</mi>", mathml):  # what it does not know, it prints as it is
            logging.getLogger("mkdocs").warning(f"{page.file.src_uri} cannot show {latex}")
        return mathml.replace("<mo>&#x02016;", '<mo stretchy="false">&#x02016;')

    return FORMULA.sub(to_mathml, content)
