import csv
import json

import pytest


def summary(folder):
    with (folder / "summary.csv").open(encoding="utf-8-sig") as file:
        return next(csv.DictReader(file))


def test_a_run_and_an_evaluation_each_report_on_the_best_weights(run, cli):
    result = cli(*run.words("max_epoch=3 eval_interval=1 test_conf=0 report=true"))
    assert result.returncode == 0, result.stderr
    assert {"index.html", "loss.png", "ap.png", "history.csv"} <= {
        p.name for p in run.folder.glob("report/*")
    }
    best = max(row["ap"] for row in run.rows("ap"))
    assert float(summary(run.folder / "report")["ap"]) == pytest.approx(best, abs=1e-6)
    assert all(row["val_loss"] > 0 for row in run.rows("ap"))

    flags = ["--fuse", "--speed", "--seed", 0, "--bootstrap", 100, "--json", run.root / "scores.json"]
    result = cli("eval", "-expn", run.name, *flags, "output_dir", run.root)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("has no effect") == 3
    low, high = json.loads((run.root / "scores.json").read_text())["ap_interval"]
    assert low <= best <= high
    assert summary(run.folder / "eval_val")["ap"] == summary(run.folder / "report")["ap"]

    (run.root / "taken").write_text("mine")
    result = cli("eval", "-c", run.folder / "best_ckpt.pth", "--report", run.root / "taken")
    assert (result.returncode, (run.root / "taken").read_text()) == (0, "mine")
    assert "could not be written" in result.stderr
    assert "AP50" in result.stdout

    assert cli(*run.words("max_epoch=1"), "--overwrite").returncode == 0
    assert not list(run.folder.glob("report/[!.]*")), "the replaced run's report would mislead"
