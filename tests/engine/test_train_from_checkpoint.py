"""The second round: starting from a model of ours, with more folders and more classes."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

import detector
from detector.checkpoint import load_checkpoint
from detector.datasets import load_dataset
from detector.datasets.join import join_datasets
from detector.datasets.synthetic import draw_shapes
from detector.evaluation import score
from detector.exp import Exp
from detector.structures import Detections
from tests.engine.runs import Run, signal_at

BRIEF = "max_epoch=1", "report=false", "device=cpu", "num_threads=1", "seed=0"


def test_our_checkpoint_alone_names_the_network_its_sizes_its_data_and_the_next_run(run, cli, tmp_path):
    cli(*run.words("max_epoch=1 input_size=64x96 test_size=96 act=relu train_on_crowds=true"))
    for before, name in (("run", "run_2"), ("run_2", "run_3")):
        ckpt = tmp_path / before / "best_ckpt.pth"
        result = cli("train", "-c", ckpt, *BRIEF, f"output_dir={tmp_path}")
        assert result.returncode == 0, result.stderr
        settings = Run(run.data, tmp_path, name).settings()
        assert settings["started_from"] == str(ckpt)
        for kept in ("width", "depth", "act", "input_size", "test_size", "data_dir", "train_on_crowds"):
            assert settings[kept] == run.settings()[kept]
    assert cli("train", "-c", run.folder / "latest_ckpt.pth", "--resume", "max_epoch=2").returncode == 0
    assert run.checkpoint()["step"] == 12
    assert run.settings()["started_from"] is None

    torch.save({"model": run.checkpoint()["model"]}, tmp_path / "bare.pth")
    assert "-n yolox-s" in cli("train", "-c", tmp_path / "bare.pth").stderr


def test_starting_weights_that_no_epoch_beats_stay_the_best_even_across_a_resume(learnt, run, cli):
    run.data, start = learnt.data, learnt.folder / "best_ckpt.pth"
    ruinous = (
        "width=0.125 batch_size=32 lr=1 scheduler=multistep milestones=9 ema=false eval_interval=1 --resume"
    )
    assert cli(*run.words(ruinous, signal_at(2)), "-c", start).returncode == 143
    result = cli(*run.words(ruinous), "-c", start)
    assert result.returncode == 0, result.stderr
    best, ap = load_checkpoint(run.folder / "best_ckpt.pth"), learnt.rows("ap")[-1]["ap"]
    torch.testing.assert_close(best.model, load_checkpoint(start).model, rtol=0, atol=0)
    assert best.step == 0
    assert run.rows("ap")[-1]["ap"] < ap
    assert "no epoch beat them" in result.stderr
    assert re.search(rf"\(mean\) +{ap:.4f}", result.stderr)
    assert re.search(rf"\(known classes\) +{ap:.4f} +{ap:.4f} +\+0.0000", result.stderr)


def test_the_best_weights_carry_their_validated_threshold(learnt):
    best = learnt.folder / "best_ckpt.pth"
    threshold = detector.evaluate(Exp(), best).confidence
    assert detector.load(best, confidence="best").options.confidence == pytest.approx(threshold)
    assert 0.01 < threshold < 0.9


def as_yolo(cli, folder, **options):
    drawn = draw_shapes(folder.with_name(f"{folder.name}_coco"), val=0, size=64, **options)
    assert cli("convert", drawn, folder, "--to", "yolo").returncode == 0
    return folder


def test_extra_data_joins_formats_by_name_with_one_score_and_stable_hold_outs(
    run, cli, renamed_shapes, tmp_path
):
    second, held_out = as_yolo(cli, tmp_path / "second", train=30, seed=5), []
    for extra in (f"{second}", f"{renamed_shapes},{second}"):
        result = cli(*run.words(f"max_epoch=1 batch_size=16 --overwrite val_fraction=0.3 extra_data={extra}"))
        assert result.returncode == 0, result.stderr
        held_out.append(
            [line for line in (run.folder / "held_out.txt").read_text().splitlines() if "second" in line]
        )
    assert held_out[0] == held_out[1] != []
    assert run.checkpoint()["classes"][-1] == "<wedge> {0}"
    assert run.checkpoint()["step"] == -(-(22 + 10 + 30 - len(held_out[0])) // 16)
    assert "sources" not in run.rows("ap")[-1]
    assert f"{10 + 6 + len(held_out[0])} images at" in cli("eval", "-c", run.folder / "best_ckpt.pth").stderr

    # Naming a folder again must not move it, since the later one's labels win.
    for name, repeated in {"run_2": second, "run_3": renamed_shapes}.items():
        again = cli(
            "train",
            "-c",
            run.folder,
            *BRIEF,
            f"extra_data={repeated}",
            f"output_dir={tmp_path}",
            "-expn",
            name,
        )
        assert again.returncode == 0, again.stderr
        assert Run(run.data, tmp_path, name).settings()["extra_data"] == [str(renamed_shapes), str(second)]


def test_detections_of_a_class_that_a_folder_does_not_label_are_not_scored_there(shapes, renamed_shapes):
    joined = join_datasets([load_dataset(shapes), load_dataset(renamed_shapes)])
    index, wedge = joined.splits["val"], joined.classes.index("<wedge> {0}")

    def ap_with_a_stray_wedge_in(stray):
        found = []
        for image in range(len(index)):
            boxes, labels = index.targets(image)
            if image == stray:
                boxes, labels = np.vstack([[[0, 0, 9, 9]], boxes]), np.append(wedge, labels)
            found.append(Detections(boxes, np.where(boxes[:, 2] == 9, 0.9, 0.5), labels))
        return score(index, found).per_class["<wedge> {0}"]

    assert ap_with_a_stray_wedge_in(0) == pytest.approx(1)
    assert ap_with_a_stray_wedge_in(len(index) - 1) < 0.95
    assert not joined.splits["train"].crowd.any()


@pytest.mark.parametrize(
    "in_file", ["data_dir = 'gone'; train_ann = 'gone.json'", "sources = 'a', 'b'; source_weights = 1, 2"]
)
def test_data_on_the_command_line_wins_over_either_kind_in_the_file(run, cli, renamed_shapes, in_file):
    given = f"sources={run.data},{renamed_shapes}" if "data_dir" in in_file else ""
    result = cli(*run.words(f"max_epoch=1 batch_size=16 {given}", in_file))
    assert result.returncode == 0, result.stderr
    assert bool(run.settings()["sources"]) == bool(given) != bool(run.settings()["data_dir"])


def test_the_whole_loop_on_aquarium(real_data, cli, tmp_path):
    """Six classes on a quarter of the photos; select and pre-label; add true labels and the seventh; continue."""
    aquarium, first, pool = real_data / "aquarium", tmp_path / "first", tmp_path / "pool"
    shutil.copytree(aquarium, first, copy_function=shutil.copyfile)
    pool.mkdir()
    for number, photo in enumerate(sorted(first.glob("train/images/*"))):
        if number % 4:
            photo.rename(pool / photo.name)
            (first / f"train/labels/{photo.stem}.txt").unlink()

    def succeeds(*words):
        result = cli(*words)
        assert result.returncode == 0, result.stderr
        return result

    brief = "eval_interval=99", "precision=fp32", "report=false", "seed=0", f"output_dir={tmp_path}"
    weights, six = (
        real_data / "weights/yolox_nano.pth",
        "classes=fish,jellyfish,penguin,puffin,starfish,stingray",
    )
    succeeds(
        "train",
        "-n",
        "nano",
        "-c",
        weights,
        f"data_dir={first}",
        six,
        "input_size=160",
        "max_epoch=8",
        *brief,
    )
    before, after = tmp_path / "yolox_nano", tmp_path / "yolox_nano_2"

    second = tmp_path / "second"
    succeeds(
        "predict", "-c", before / "best_ckpt.pth", pool, "--dataset", second, "--to", "yolo", "--select", 112
    )
    photos = [*second.rglob("*.jpg")]
    assert len(photos) == 112
    assert all(photo.read_bytes() == (pool / photo.name).read_bytes() for photo in photos)
    corrected = tmp_path / "corrected"
    corrected.mkdir()
    for photo in photos:
        shutil.copy(photo, corrected)
        shutil.copyfile(aquarium / f"train/labels/{photo.stem}.txt", corrected / f"{photo.stem}.txt")
    (corrected / "classes.txt").write_text("\n".join(load_dataset(first).classes))

    result = succeeds(
        "train", "-c", before / "best_ckpt.pth", f"extra_data={corrected}", "max_epoch=12", *brief
    )
    assert "yet to learn: shark" in result.stderr
    assert float(re.search(r"\(known classes\).* (\S+)\n", result.stderr)[1]) >= -0.01
    assert float(re.search(r"shark +- +(\S+)", result.stderr)[1]) > 0.03
    assert "shark" in succeeds("compare", before, after, "--json", tmp_path / "compared.json").stdout
    assert json.loads((tmp_path / "compared.json").read_text())
