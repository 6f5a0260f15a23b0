import pytest

from detector.errors import SettingError
from detector.exp import get_exp
from detector.exp.presets import PRESETS
from detector.models import ARCHITECTURES


def write(tmp_path, body, name="mine.py"):
    (tmp_path / name).write_text(f"from detector.exp import Nano\n\nclass Exp(Nano):\n    {body}\n")
    return tmp_path / name


def test_class_attributes_init_and_invented_attributes_all_work(tmp_path, logs):
    (tmp_path / "sibling.py").write_text("EPOCHS = 7")
    body = """max_epochs = 5
    flavour = 1.5
    test_size = [320, 320]
    def __init__(self):
        import numpy, sibling
        self.input_size = tuple(numpy.array([64, 96]))
        self.max_epoch, self.lr, self.here = sibling.EPOCHS, numpy.float32(0.5), __file__"""
    exp = get_exp(write(tmp_path, body, "json.py")).update(flavour="2")
    assert exp.max_epoch == 7
    assert exp.test_size == (320, 320)
    assert exp.flavour == 2.0
    assert exp.exp_name == "json"
    assert exp.width == 0.25
    assert list(map(type, (exp.lr, *exp.input_size))) == [float, int, int]
    assert len(logs) == 1
    assert "'max_epochs' is not a setting" in logs[0]
    assert "Did you mean 'max_epoch'" in logs[0]
    assert not {"model", "optimizer"} & vars(exp).keys()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("depth = 1 / 0", r"mine\.py:4: ZeroDivisionError"),
        ("depth = = 1", r"mine\.py:4: SyntaxError"),
        ("import missing_module", r"mine\.py:4: ModuleNotFoundError: No module named 'missing_module'"),
        ("def __init__(self):\n        self.nothing", r"mine\.py:5: AttributeError"),
        ("input_size = (600, 600)", r"mine\.py: input_size .* 608"),
        ("pass\ndel Exp", "must define one subclass"),
    ],
)
def test_a_faulty_file_gives_its_own_error_and_line(tmp_path, body, message):
    with pytest.raises(SettingError, match=message):
        get_exp(write(tmp_path, body))


def test_presets_are_the_published_architectures():
    for name in ARCHITECTURES:
        exp = get_exp(name=f"yolox-{name}")
        assert (exp.depth, exp.width, exp.depthwise, exp.backbone) == ARCHITECTURES[name]
    assert type(get_exp(name="yolov3")) is PRESETS["darknet53"]
    with pytest.raises(SettingError, match="Did you mean 'yolox-nano'"):
        get_exp(name="yolox-nanno")
