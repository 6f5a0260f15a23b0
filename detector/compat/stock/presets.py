"""Stands in for `yolox.exp.default` and `yolox.exp.get_exp`."""

from pathlib import Path

from detector.compat.stock.exp import Exp
from detector.compat.stock.models import YOLOFPN, YOLOPAFPN, YOLOX, YOLOXHead
from detector.errors import SettingError
from detector.exp.loading import run_file
from detector.models import ARCHITECTURES


class S(Exp):
    exp_name = "yolox_s"
    depth, width = ARCHITECTURES["s"][:2]


class M(Exp):
    exp_name = "yolox_m"
    depth, width = ARCHITECTURES["m"][:2]


class L(Exp):
    exp_name = "yolox_l"


class X(Exp):
    exp_name = "yolox_x"
    depth, width = ARCHITECTURES["x"][:2]


class Tiny(Exp):
    exp_name = "yolox_tiny"
    depth, width = ARCHITECTURES["tiny"][:2]
    input_size = test_size = (416, 416)
    random_size, mosaic_scale, enable_mixup = (10, 20), (0.5, 1.5), False


class Nano(Tiny):
    exp_name = "yolox_nano"
    depth, width = ARCHITECTURES["nano"][:2]
    mosaic_prob = 0.5

    def get_model(self) -> YOLOX:
        if "model" not in vars(self):
            neck = YOLOPAFPN(self.depth, self.width, depthwise=True, act=self.act)
            self.model = YOLOX(neck, YOLOXHead(self.num_classes, self.width, act=self.act, depthwise=True))
        return super().get_model()


class V3(Exp):
    exp_name = "yolov3"

    def get_model(self) -> YOLOX:
        if "model" not in vars(self):
            head = YOLOXHead(self.num_classes, self.width, in_channels=(128, 256, 512), act="lrelu")
            self.model = YOLOX(YOLOFPN(), head)
        return super().get_model()


PRESETS = {preset.exp_name: preset for preset in (S, M, L, X, Tiny, Nano, V3)}


def get_exp(exp_file: str | None = None, exp_name: str | None = None) -> Exp:
    if exp_file is not None:
        return run_file(Path(exp_file)).Exp()
    if (preset := PRESETS.get(str(exp_name).replace("-", "_"))) is None:
        raise SettingError(f"get_exp knows no {exp_name!r}, only {', '.join(PRESETS)}.")
    return preset()
