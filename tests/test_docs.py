"""The manual's examples run: each page's ```python blocks in order, in one namespace, in an empty folder."""

import re
import textwrap

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`]*`", re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#]+)[^)]*\)")


def pages(pattern):
    return [pytest.param(page, id=page.name) for page in PAGES if pattern.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", pages(BLOCK))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # The blank lines make a traceback point at the page's own lines.
        code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(code, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", pages(LINK))
def test_the_links_lead_somewhere(page):
    targets = LINK.findall(CODE.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
