"""Models side by side: the values, the table, the JSON and the page."""

import json
import shutil
from dataclasses import replace

import pytest

import detector
from detector.checkpoint import load_checkpoint, save_checkpoint
from detector.datasets.synthetic import draw_shapes
from detector.exp import Exp
from tests.engine.fitted import fitted_run
from tests.messages import assert_told

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return fitted_run(tmp_path_factory.mktemp("fitted"))


@pytest.fixture(scope="module")
def best(fitted):
    return fitted.folder / "best_ckpt.pth"


@pytest.fixture(scope="module")
def blurred(best, tmp_path_factory):
    """The same model with boxes that are too large, under a name like a sweep's."""
    checkpoint, path = load_checkpoint(best), tmp_path_factory.mktemp("sweep") / "lr=0.5" / "best_ckpt.pth"
    biases = [key for key in checkpoint.model if "reg_preds" in key and key.endswith("bias")]
    weights = {**checkpoint.model, **{key: checkpoint.model[key] + 0.2 for key in biases}}
    save_checkpoint(replace(checkpoint, model=weights, settings={**checkpoint.settings, "lr": 0.5}), path)
    return path.parent


def test_a_better_run_is_called_better_in_the_table_the_json_and_the_page(
    fitted, best, blurred, cli, tmp_path
):
    result = cli(
        "compare", blurred, fitted.folder, "--json", tmp_path / "out.json", "--report", tmp_path / "page"
    )
    assert result.returncode == 0, result.stderr
    document, alone = json.loads((tmp_path / "out.json").read_text()), detector.evaluate(Exp(), best)
    first, second = document["models"]
    assert second["ap"] == alone.ap
    assert second["per_class"] == alone.per_class
    assert second["f1"] == alone.f1
    difference = second["difference"]
    assert difference["before"] == pytest.approx(first["ap"])
    assert difference["after"] == pytest.approx(second["ap"])
    assert 0 < difference["interval"][0] < difference["change"] < difference["interval"][1]
    assert document["settings"] == {"lr": {"A": 0.5, "B": 0.01}}

    page = (tmp_path / "page/index.html").read_text()
    for text in (
        "B is better than A",
        "data, its val split: 24 images",
        f"{difference['change']:+.4f}",
        "traffic light",
    ):
        assert text in result.stdout, text
        assert text in page, text
    assert {path.stem for path in tmp_path.glob("page/*.png")} == {
        "precision-recall",
        "classes",
        "ap",
        "loss",
    }


def test_an_export_and_a_loaded_detector_score_as_their_checkpoint(best, blurred, tmp_path):
    pytest.importorskip("onnxruntime")
    model = detector.load(best)
    comparison = detector.compare(
        [best, model, detector.export(model, tmp_path / "model.onnx", opset=17), blurred]
    )
    assert [verdict.partition(":")[0] for verdict in comparison.verdicts()] == [
        "B scores the same as A",
        "C scores the same as A",
        "D is worse than A",
    ]
    assert list(comparison.settings) == ["lr"]


def test_how_each_detector_is_run_counts_among_its_settings(best):
    voting = detector.load(best, Exp().update(box_voting=True))
    plain = detector.load(best, Exp().update(box_voting=False))
    assert detector.compare([voting, plain.with_options(tile=64, tta=True)]).settings == {
        "box_voting": {"A": True, "B": False},
        "test_tile": {"A": 0, "B": 64},
        "tta": {"A": False, "B": True},
    }


def test_a_class_that_one_model_lacks_is_set_apart_and_names_stay_text(fitted, best, tmp_path):
    data = shutil.copytree(fitted.data, tmp_path / "data")
    for labels in data.glob("annotations/*.json"):
        labels.write_text(labels.read_text().replace('"traffic light"', f'"{MARKUP}"'))
    checkpoint = load_checkpoint(best)
    save_checkpoint(replace(checkpoint, classes=(*checkpoint.classes[:2], MARKUP)), tmp_path / "more.pth")
    comparison = detector.compare(
        [best, tmp_path / "more.pth"], Exp().update(data_dir=data), report_dir=tmp_path / "page"
    )
    first, second = comparison.models
    assert MARKUP not in first.per_class
    assert second.per_class[MARKUP] > 0
    assert second.difference.change == pytest.approx(second.per_class[MARKUP] / 3)
    assert second.shared_difference.change == 0
    assert f"B knows {MARKUP}; A does not" in comparison.table()
    page = (tmp_path / "page/index.html").read_text()
    assert "<script" not in page
    assert "&lt;script" in page


def test_all_are_scored_on_the_same_images_and_a_flattered_one_is_named(run, learnt, cli, tmp_path):
    best = learnt.folder / "best_ckpt.pth"
    run.data = draw_shapes(tmp_path / "unsplit", train=20, val=0, size=64, seed=7)
    assert cli(*run.words("max_epoch=1 batch_size=16")).returncode == 0
    held_out = len((run.folder / "held_out.txt").read_text().splitlines())
    for comparison in (
        detector.compare([best, run.folder]),
        detector.compare([run.folder, best], Exp().update(data_dir=run.data)),
    ):
        assert comparison.data.startswith(f"unsplit, a hold-out: {held_out} image")
        assert "too few images" in comparison.verdicts()[0]
        assert not comparison.warnings()
    result = cli("compare", best, run.folder, "--split", "all", "test_size=96", "report=false")
    assert_told(result.stdout, "B was trained", f" {20 - held_out} of")
    assert "A was trained" not in result.stdout
    assert result.stderr.count("20 images at (96, 96)") == 2


def test_mistakes_exit_with_two_and_lose_nothing(fitted, best, cli, tmp_path):
    (unfinished := tmp_path / "unfinished").mkdir()
    (unfinished / "metrics.jsonl").touch()
    before = best.read_bytes()
    for words, cause in [
        ([best], "list of 2 to"),
        (["test_size=64"], "list of 2 to"),
        ([best, tmp_path / "absent"], "absent"),
        ([best, unfinished], "has no best_ckpt.pth"),
        ([best, fitted.data], str(fitted.data)),
        ([best, best, "--bootstrap", 5], "bootstrap must be"),
        ([best, best, "--json", best], "would overwrite"),
    ]:
        result = cli("compare", *words)
        assert result.returncode == 2, result.stderr
        assert cause in result.stderr, result.stderr
    assert best.read_bytes() == before
