"""Each task through the real commands, crossed with what a run can do."""

import json
import shutil

import pytest

import detector
from detector.datasets.synthetic import draw_shapes
from tests.engine.runs import Run, signal_at
from tests.models.foundations import write_foundation
from tests.processes import Command

TASKS = "rotated", "keypoints", "masks"
each_task = pytest.mark.parametrize("task", TASKS)


def succeeds(result):
    assert result.returncode == 0, result.stderr
    return result


def refuses(result, *facts):
    assert result.returncode == 2, result.stderr
    for fact in facts:
        assert fact in result.stderr


@pytest.fixture(scope="module")
def taught(learnt, tmp_path_factory):
    """Gives the run that teaches a task to the box model `learnt`, made on first use."""
    root = tmp_path_factory.mktemp("taught")
    elongated = draw_shapes(root / "elongated", train=256, val=32, size=96, seed=1, elongated=True)

    def of(task):
        run = Run(elongated if task == "rotated" else learnt.data, root, task)
        if not run.folder.exists():
            settings = (
                f"task={task} width=0.125 batch_size=8 max_epoch=4 random_size=2,2 mosaic_prob=0 lr=0.003"
            )
            if task == "rotated":  # Thin shapes need more pixels, and are new to the box model.
                settings += " input_size=96 random_size=3,3 max_epoch=6 lr=0.005"
            words = run.words(f"{settings} eval_interval=9 checkpoint_epochs=9 -c {learnt.folder}")
            command = Command(words, root / f"{task}.log")
            assert command.wait(seconds=600) == 0, command.output
        return run

    return of


@each_task
def test_a_box_model_learns_the_task_and_evaluation_agrees(taught, task, cli, tmp_path):
    run = taught(task)
    [last] = run.rows("ap")
    assert last["ap50"] > 0.3
    assert last["box_ap"] > 0.15
    assert last["ap"] != last["box_ap"]
    succeeds(cli("eval", "-c", run.folder, "report=false", "--json", tmp_path / "own.json"))
    assert json.loads((tmp_path / "own.json").read_text())["stats"][0] == pytest.approx(last["ap"], abs=0.01)
    found = detector.load(run.folder, confidence=0.01, device="cpu")(next(run.data.glob("val/*.jpg")))
    assert found.task.name == task
    assert len(found.shapes) == len(found) > 0


@each_task
def test_a_run_with_a_teacher_resumes_exactly(taught, task, cli, run, other_run, renamed_shapes):
    photos = shutil.copytree(renamed_shapes / "train", run.root / "photos")
    settings = f"task={task} unlabelled={photos} teacher={taught(task).folder} max_epoch=1 degrees=30"
    succeeds(cli(*run.words(settings)))
    assert cli(*other_run.words(settings, signal_at(5))).returncode == 143
    succeeds(cli(*other_run.words(f"{settings} --resume")))
    run.assert_same_as(other_run)
    assert len(run.checkpoint()["training"]["self_training"]["labels"]) > 4


def test_a_teacher_of_boxes_teaches_those_to_masks_and_is_refused_for_rotated_boxes(
    learnt, cli, run, renamed_shapes
):
    settings = f"unlabelled={renamed_shapes / 'train'} teacher={learnt.folder} max_epoch=1"
    refuses(cli(*run.words(f"task=rotated {settings}")), "teacher", "task=rotated")
    succeeds(cli(*run.words(f"task=masks {settings}")))


def test_a_new_run_has_the_task_of_its_weights_unless_given_another(taught, cli, run, other_run):
    settings = f"width=0.125 max_epoch=1 -c {taught('keypoints').folder}"
    succeeds(cli(*run.words(settings)))
    assert run.settings()["task"] == "keypoints"
    assert "Not loaded" not in succeeds(cli(*other_run.words(f"{settings} task=masks"))).stderr
    assert other_run.checkpoint()["task"] == "masks"
    # It knows the classes, but has a task to learn.
    assert other_run.settings()["lr"] > 2 * run.settings()["lr"]
    refuses(cli(*other_run.words(f"{settings} task=rotated --resume")), "task")
    refuses(cli("eval", "-c", run.folder, "task=masks"), "task=keypoints")


def test_another_skeleton_is_refused_in_training_and_in_evaluation(taught, cli, run):
    other = shutil.copytree(run.data, run.root / "other")
    for file in other.glob("annotations/*.json"):
        file.write_text(file.read_text().replace('"left', '"port'))
    weights = taught("keypoints").folder
    refuses(cli(*run.words(f"width=0.125 -c {weights}"), f"data_dir={other}"), "skeleton")
    refuses(cli("eval", "-c", weights, f"data_dir={other}"), "skeleton")
    refuses(cli(*run.words("task=keypoints flip_prob=0.5"), f"data_dir={other}"), "flip_idx")
    succeeds(cli(*run.words("task=keypoints max_epoch=1 recipe=yolox"), f"data_dir={other}"))
    assert run.settings()["flip_prob"] == 0


def with_boxes_alone(data, folder):
    for file in shutil.copytree(data, folder).glob("annotations/*.json"):
        document = json.loads(file.read_text())
        kept = "id", "image_id", "category_id", "bbox"
        document["annotations"] = [{key: each[key] for key in kept} for each in document["annotations"]]
        document["categories"] = [
            {key: each[key] for key in ("id", "name")} for each in document["categories"]
        ]
        file.write_text(json.dumps(document))
    return folder


@each_task
def test_a_task_without_its_labels_is_refused(task, cli, run):
    plain = with_boxes_alone(run.data, run.root / "plain")
    refuses(cli(*run.words(f"task={task}"), f"data_dir={plain}"), f"task={task} needs", "task=boxes")


@pytest.mark.parametrize("task", ["keypoints", "masks"])
def test_a_folder_of_boxes_is_trained_on_and_a_test_split_needs_no_labels(task, cli, run):
    plain = with_boxes_alone(
        draw_shapes(run.root / "drawn", train=4, val=2, size=64, seed=7), run.root / "plain"
    )
    succeeds(cli(*run.words(f"task={task} max_epoch=1 batch_size=13 extra_data={plain}")))
    assert len(run.checkpoint()["lineage"]["trained"]) == 8 * (22 + 4)

    file = plain / "annotations/instances_val.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"annotations": []}))
    test = f"test_ann={file}", f"test_images={plain / 'val'}", "extra_data=none", "test_conf=1e-6"
    succeeds(cli("eval", "-c", run.folder, "--test", "--results", run.root / "found.json", *test))
    key = {"keypoints": "keypoints", "masks": "segmentation"}[task]
    assert key in json.loads((run.root / "found.json").read_text())[0]


def test_custom_code_that_would_ignore_the_shapes_is_refused(cli, run):
    loss = """
        def get_loss(self):
            class Loss(torch.nn.Module):
                def forward(self, raw, targets, counts, grid, use_l1):
                    return {"all": raw.sum()}
            return Loss()
    """
    refuses(cli(*run.words("task=masks", loss)), "shapes=None")
    refuses(cli(*run.words("task=masks keypoint_sigmas=0.1")), "keypoint_sigmas")


def test_masks_train_on_two_ranks_with_a_foundation_crops_and_accumulation(run, tmp_path):
    write_foundation(tmp_path / "vit")
    settings = f"task=masks foundation={tmp_path / 'vit'} train_on_crops=true accumulate=2"
    command = Command(run.words(f"{settings} max_epoch=1 re_prob=0.5 -d 2"), tmp_path / "log")
    assert command.wait() == 0, command.output
    assert run.rows("mask_loss")[-1]["mask_loss"] > 0
