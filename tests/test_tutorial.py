"""The tutorial, run from top to bottom as its notebook, on fewer images and for one epoch."""

import json
import os
import sysconfig

import nbformat
from nbclient import NotebookClient

from tools.make_notebook import NOTEBOOK, PAGE, notebook_of

SHORTER = {"train=1600, val=100, test=200": "train=16, val=4, test=4", "max_epoch=8": "max_epoch=1"}


def test_the_notebook_is_the_page():
    stored = nbformat.read(NOTEBOOK, as_version=4)
    assert stored == notebook_of(PAGE.read_text("utf-8")), "Run `python tools/make_notebook.py`."


def test_the_notebook_runs(tmp_path, monkeypatch):
    text = NOTEBOOK.read_text("utf-8")
    for long, short in SHORTER.items():
        assert long in text
        text = text.replace(long, short)
    notebook = nbformat.reads(text, as_version=4)
    for cell in notebook.cells:
        # IPython raises nothing if a command fails.
        if cell.cell_type == "code" and cell.source.startswith("!"):
            cell.source = "".join(f"{line}\nassert _exit_code == 0\n" for line in cell.source.splitlines())
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))

    NotebookClient(notebook, startup_timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    assert isinstance(json.loads((tmp_path / "found.json").read_text()), list)
    run = tmp_path / "runs/shapes"
    named = ["first_batch.jpg", "report/index.html", "report/loss.png", "report/ap.png"]
    assert [name for name in named if not (run / name).is_file()] == []
    for name in ("labels/labels.jpg", "predictions/test_000001.jpg", "shapes.onnx"):
        assert (tmp_path / name).is_file()
