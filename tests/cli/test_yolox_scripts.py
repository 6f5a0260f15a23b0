import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest

import detector
from detector.cli.yolox_scripts import demo_command
from tests.inference.samples import picture, read_video, write_checkpoint, write_picture, write_video

TOOLS = Path(__file__).parents[2] / "tools"
EXPERIMENT = """
from yolox.exp import Exp as Base

class Exp(Base):
    def __init__(self):
        super().__init__()
        self.depth, self.width, self.num_classes = 0.33, 0.0625, 3
        self.test_size = (64, 96)
        self.exp_name, self.output_dir = "mine", "YOLOX_outputs"
"""


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    """Run a line in a folder that holds a YOLOX experiment and its run."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(EXPERIMENT)
    write_checkpoint(Path("YOLOX_outputs/mine/best_ckpt.pth"), bare=True)
    write_picture(Path("assets/dog.jpg"))

    def run(line):
        name, *words = line.split()
        monkeypatch.setattr(sys, "argv", [name, *words])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(TOOLS / name), run_name="__main__")
        return subprocess.CompletedProcess(line, stop.value.code, *capsys.readouterr())

    return run


def test_the_image_demo_uses_the_runs_best_checkpoint_and_saves_beside_it(script):
    result = script(
        "demo.py image -f mine.py --path assets --conf 0.25 --nms 0.45 --tsize 64 --save_result --fuse"
    )
    assert result.returncode == 0, result.stderr
    assert "--fuse changes nothing" in result.stderr
    assert len(list(Path("YOLOX_outputs/mine/vis_res").glob("*/dog.jpg"))) == 1


def test_the_video_demo_with_another_run_and_trailing_settings(script):
    write_video(Path("clip.avi"), [picture()] * 3)
    Path("YOLOX_outputs").rename("elsewhere")
    Path("elsewhere/mine").rename("elsewhere/second")
    result = script(
        "demo.py video -f mine.py -expn second --path clip.avi --save_result output_dir elsewhere"
    )
    assert result.returncode == 0, result.stderr
    [video] = Path("elsewhere/second/vis_res").glob("*/clip.mp4")
    assert len(read_video(video)[0]) == 3


def test_the_webcam_demo_is_shown_with_yoloxs_defaults():
    line = "webcam -n yolox-s -c w.pth --camid 2 --device gpu --fp16 --legacy nmsthre 0.7"
    expected = "predict 2 --name=yolox-s --ckpt=w.pth --legacy --fp16 --no-save --show"
    assert demo_command(line.split()) == [*expected.split(), "nmsthre=0.7", "test_conf=0.3", "device=cuda"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("demo.py image -f mine.py --path assets --trt", 2, "--trt is not supported"),
        ("demo.py image -f mine.py --path assets --camid 1", 0, "--camid has no meaning"),
        ("demo.py image -f mine.py -n yolox-s --path assets", 0, "-n has no meaning"),
        ("demo.py image -f mine.py", 2, "--path"),
        ("demo.py -f mine.py --path assets", 2, "image, video or webcam"),
        ("demo.py image -n yolox-s --path assets", 2, "best_ckpt.pth"),
        ("export_onnx.py -f mine.py test_size", 2, "has no value"),
    ],
)
def test_what_has_no_meaning_is_said(script, line, status, message):
    result = script(line)
    assert result.returncode == status, result.stderr
    assert message in result.stderr, result.stderr
    assert not Path("YOLOX_outputs/mine/vis_res").exists()


def test_the_export_has_yoloxs_defaults(script):
    result = script("export_onnx.py -f mine.py --no-onnxsim")
    assert result.returncode == 0, result.stderr
    assert "--no-onnxsim changes nothing" in result.stderr, result.stderr
    session = onnxruntime.InferenceSession("yolox.onnx")
    ends = [(end.name, end.shape) for end in (*session.get_inputs(), *session.get_outputs())]
    assert ends == [("images", [1, 3, 64, 96]), ("output", [1, 126, 8])]
    assert onnx.load("yolox.onnx").opset_import[0].version == 11
    assert detector.load("yolox.onnx").backend.metadata["form"] == "raw"


def test_every_export_flag_is_honoured(script):
    flags = "--output-name m.onnx --input x --output y -o 12 --dynamic --decode_in_inference"
    result = script(f"export_onnx.py -f mine.py {flags} test_size (96,128)")
    assert result.returncode == 0, result.stderr
    session = onnxruntime.InferenceSession("m.onnx")
    ends = [(end.name, end.shape) for end in (*session.get_inputs(), *session.get_outputs())]
    assert ends == [("x", ["batch", 3, 96, 128]), ("y", ["batch", 252, 8])]
    assert onnx.load("m.onnx").opset_import[0].version == 12
    assert detector.load("m.onnx").backend.metadata["form"] == "decoded"
