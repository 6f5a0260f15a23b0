"""Write docs/tutorial.ipynb from docs/tutorial.md, which is the one to edit: python tools/make_notebook.py"""

import re
from collections.abc import Iterator
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
NOTEBOOK = PAGE.with_suffix(".ipynb")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def cells(page: str) -> Iterator[nbformat.NotebookNode]:
    """Yield a code cell for each block of Python or of commands, and a Markdown cell for all between them."""
    start = 0
    for block in re.finditer(r"^```(\w*)\n(.*?)\n```$", page, re.MULTILINE | re.DOTALL):
        language, code = block.groups()
        if language in ("python", ""):
            yield new_markdown_cell(page[start : block.start()].strip())
            yield new_code_cell(code if language else shell_escapes(code))
            start = block.end()
    yield new_markdown_cell(page[start:].strip())


def shell_escapes(commands: str) -> str:
    """Put each command on one line that starts with `!`."""
    return "\n".join(f"!{line}" for line in re.sub(r"\\\n *", "", commands).splitlines())


def notebook_of(page: str) -> nbformat.NotebookNode:
    """Return the page as a notebook without outputs. Its cells are numbered, so that it is the same each time."""
    notebook = new_notebook(
        cells=[cell for cell in cells(page) if cell.source], metadata={"kernelspec": KERNEL}
    )
    for number, cell in enumerate(notebook.cells, 1):
        cell.id = f"cell-{number}"
    return notebook


if __name__ == "__main__":
    nbformat.write(notebook_of(PAGE.read_text("utf-8")), NOTEBOOK)
