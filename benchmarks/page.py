"""Reads and replaces the generated tables of a Markdown page.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end of table -->`.
"""

import re
from pathlib import Path

Row = dict[str, object]  # cells by their column's heading

_BLOCK = re.compile(r"^<!-- table: (\S+) -->\n(.*?)^<!-- end of table -->$", re.M | re.S)


def names(text: str) -> list[str]:
    return [block[1] for block in _BLOCK.finditer(text)]


def prose(text: str) -> str:
    """Returns the page without its tables."""
    return _BLOCK.sub("", text)


def markdown(rows: list[Row]) -> str:
    """Returns the rows as a table, whose columns are those of the first row."""
    headings = list(rows[0])
    lines = [headings, *([str(row[heading]) for heading in headings] for row in rows)]
    first, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def write(path: Path, name: str, content: str) -> None:
    """Replaces one table. The page is read anew, so that edits made during a run are kept."""
    text = path.read_text(encoding="utf-8")
    blocks = [block for block in _BLOCK.finditer(text) if block[1] == name]
    if len(blocks) != 1:
        raise ValueError(f"{path} must have one line `<!-- table: {name} -->`, with its end.")
    start, end = blocks[0].span(2)
    path.write_text(f"{text[:start]}\n{content}\n\n{text[end:]}", encoding="utf-8")
