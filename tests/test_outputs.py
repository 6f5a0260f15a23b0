"""No command replaces a file that we did not write, and each replaces its own earlier results."""

import json
import time
from pathlib import Path

import pytest
import torch

import detector
from detector.cli.predict import _new_folder
from detector.datasets import load_dataset
from detector.datasets.drawn import mark_drawn_on
from detector.errors import SettingError
from detector.evaluation.report.folder import replace_files
from detector.exp import Exp
from detector.inference.inputs import find_inputs
from detector.inference.prelabels import DatasetWriter
from detector.outputs import LEDGER, check_outputs, recorded
from tests.datasets.samples import write
from tests.inference.samples import picture, write_checkpoint, write_picture, write_video

PREDICT = "predict -c small.pth --output out --overwrite"
EVAL = "eval -c small.pth data_dir={data} data_num_workers=0 report=false"
RESULTS = {
    "out/a.jpg": f"{PREDICT} a.jpg",
    "out/labels/a.txt": f"{PREDICT} a.jpg --txt",
    "out/labels/classes.txt": f"{PREDICT} a.jpg --txt",
    "out/clip.mp4": f"{PREDICT} clip.avi",
    "out/labels/clip.frames/000001.txt": f"{PREDICT} clip.avi --txt --no-save",
    "out/tracks/clip.txt": f"{PREDICT} clip.avi --track --no-save",
    "found.json": f"{PREDICT} a.jpg --json found.json",
    "out/labels.jpg": "check {data} --output out",
    "check.json": "check {data} --json check.json",
    "eval.json": f"{EVAL} --json eval.json",
    "results.json": f"{EVAL} --results results.json",
    "compare.json": "compare small.pth small.pth data_dir={data} report=false bootstrap=100 --json compare.json",
    "out/step_1.jpg": "preview -n yolox-nano data_dir={data} width=0.0625 input_size=64 --batches 1 --output out",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "small.pth", classes=("triangle", "b", "c"))
    write_picture(tmp_path / "a.jpg")
    write_video(tmp_path / "clip.avi", [picture(), picture(1)])
    return tmp_path


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_replaced_until_its_user_puts_another_file_there(cli, home, shapes, name):
    words = RESULTS[name].format(data=shapes).split()
    for _ in range(2):
        result = cli(*words)
        assert result.returncode == 0, result.stderr
    Path(name).write_text('{"mine": 1}')
    result = cli(*words)
    assert result.returncode == 2
    assert name in result.stderr
    assert Path(name).read_text() == '{"mine": 1}'


def test_a_photo_within_the_output_within_the_source_is_kept(cli, home):
    write_picture(Path("in/a.jpg"))
    before = write_picture(Path("in/more/a.jpg"), seed=1).read_bytes()
    assert cli("predict", "-c", "small.pth", "in", "--output", "in/more", "--overwrite").returncode == 2
    assert Path("in/more/a.jpg").read_bytes() == before


def test_pictures_that_a_release_marked_are_replaced_on_request(cli, home):
    mark_drawn_on(write_picture(Path("out/a.jpg")))
    assert "--overwrite" in cli("predict", "-c", "small.pth", "a.jpg", "--output", "out").stderr
    assert cli(*RESULTS["out/a.jpg"].split()).returncode == 0


def test_a_killed_writers_file_is_ours_and_a_cut_off_line_does_no_harm(tmp_path):
    (tmp_path / LEDGER).write_text('["a.mp4", "12')
    with recorded(path := tmp_path / "a.mp4"):
        path.write_text("half")
        check_outputs("It", [path])
    path.write_text("mine")
    with pytest.raises(SettingError, match="did not write"):
        check_outputs("It", [path])


@pytest.mark.parametrize(
    "names", [["m.onnx"], ["m.pt2"], ["m_ncnn/model.param", "m_ncnn/model.bin", "m_ncnn/metadata.json"]]
)
def test_an_export_replaces_no_other_tools_model(small, tmp_path, names):
    write(tmp_path, dict.fromkeys(names, "{}"))
    with pytest.raises(SettingError, match="would overwrite"):
        detector.export(small, tmp_path / names[0].partition("/")[0])


@pytest.mark.parametrize(
    "name", ["settings.json", "metrics.jsonl", "held_out.txt", "first_batch.jpg", "best_ckpt.pth"]
)
def test_training_replaces_nothing_in_anothers_folder(run, cli, name):
    run.folder.mkdir()
    torch.save({"model": {}}, run.folder / name)
    before = (run.folder / name).read_bytes()
    result = cli(*run.words("--overwrite"))
    assert result.returncode == 2
    assert name in result.stderr
    assert (run.folder / name).read_bytes() == before


def test_overwriting_a_run_keeps_what_its_user_added(run, cli):
    write(run.folder, {"train_log.txt": "YOLOX's\n"})
    assert cli(*run.words("max_epoch=1 batch_size=16")).returncode == 0
    assert (run.folder / "train_log.txt").read_text().startswith("YOLOX's")
    added = ["tensorboard/notes.txt", "overwritten_run/notes.txt"]
    write(run.folder, dict.fromkeys(added, "mine"))
    assert cli(*run.words("max_epoch=1 batch_size=16 --overwrite")).returncode == 0
    assert [(run.folder / name).read_text() for name in added] == ["mine", "mine"]
    assert not list(run.folder.glob("overwritten_run/*.pth"))


def test_a_changed_report_is_refused_before_training_and_not_at_its_end(run, cli):
    replace_files(run.folder / "report", {"classes.csv": b"ours"})
    (run.folder / "report/classes.csv").write_text("mine")
    result = cli(*run.words("max_epoch=1 report=true --overwrite"))
    assert result.returncode == 2
    assert "classes.csv" in result.stderr
    assert not list(run.folder.glob("*.pth"))


def test_two_commands_in_one_second_get_a_folder_each(home, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    with _new_folder(Exp()) as first, _new_folder(Exp()) as second:
        assert first != second
    assert not Path("runs").exists()


def test_prelabelling_keeps_its_work_if_a_photo_vanishes(small, home, logs):
    photos = [write_picture(home / f"in/{name}.jpg", seed) for seed, name in enumerate("abc")]
    sources = find_inputs(["in"])
    writer = DatasetWriter(home / "set", "coco", small.classes, sources)
    for prediction in small.stream(sources):
        writer.write(prediction)
    photos[1].unlink()
    writer.finish()
    [index] = load_dataset(home / "set", splits=["all"]).splits.values()
    assert [Path(file).name for file in index.files] == ["a.jpg", "c.jpg"]
    assert any("b.jpg" in line for line in logs)
    assert len(json.loads((home / "set/.prelabels").read_text())) == 2


@pytest.mark.parametrize(
    "flags", [*(f"--dataset set --to {to}" for to in ("cvat", "voc", "labelme", "labelstudio")), "--txt"]
)
def test_an_impossible_class_name_is_refused_before_any_work(cli, home, flags):
    write_checkpoint(home / "small.pth", classes=("a\nb", "c", "d"))
    result = cli("predict", "-c", "small.pth", "a.jpg", "--json", "found.json", *flags.split())
    assert result.returncode == 2
    assert "class name" in result.stderr
    assert not Path("found.json").exists()
