"""A .pt2 file is read as data: it computes what torch would, and none of its own code runs."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import detector
from detector.errors import CheckpointError
from detector.standalone import RUNTIMES

PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"


class Varied(nn.Module):
    """It has each kind of stored tensor, of argument and of inner graph."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.register_buffer("passing", torch.tensor([2, 0]), persistent=False)
        self.constant = torch.tensor(1.5, dtype=torch.float64)

    def forward(self, images):
        first, second = self.conv(images).chunk(2, dim=1)
        with torch.no_grad():
            scale = second.max(dim=1).values.clamp(max=float("inf"))
        with torch.autocast("cpu", enabled=False):
            first = nn.functional.gelu(first, approximate="tanh") * scale[:, None]
        picked = first[:, :, self.passing].contiguous().to(torch.float64) + self.constant
        wanted = (picked > 0) & (picked < 2) | ~picked.isfinite()
        return (picked * wanted + torch.arange(6)).reshape(images.shape[0] * 2, -1)


@pytest.fixture(scope="module")
def saved():
    """The module, and the files in its archive."""
    module = Varied()
    program = torch.export.export(
        module, (torch.rand(2, 3, 8, 8),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    torch.export.save(program, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return module, {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def archived(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(f"archive/{name}", content)
    return path


def assert_computes(path, module):
    images = torch.rand(3, 3, 8, 8)
    session = RUNTIMES["pt2"].open(torch, path, None, 0)
    assert session.input_shape == [None, 3, 8, 8]
    np.testing.assert_allclose(session.run(images.numpy())[0], module(images).detach(), atol=1e-5)


def test_it_computes_what_its_module_does(saved, tmp_path):
    module, files = saved
    assert_computes(archived(tmp_path / "m.pt2", files), module)


class Marks:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def with_pickle(files, marker, place):
    torch.save(Marks(marker), buffer := io.BytesIO())
    if not place.endswith(".json"):
        return files | {place: buffer.getvalue()}
    config = json.loads(files[place])
    entry = next(iter(config["config"].values()))
    entry["use_pickle"] = True
    return files | {
        place: json.dumps(config),
        f"{place.rpartition('/')[0]}/{entry['path_name']}": buffer.getvalue(),
    }


@pytest.mark.parametrize(
    "place",
    [
        WEIGHTS,
        CONSTANTS,
        "data/sample_inputs/model.pt",
        "data/weights/model.pt",
        "data/aotinductor/model/model.so",
    ],
)
def test_pickles_and_libraries_are_refused(saved, tmp_path, place):
    path = archived(tmp_path / "m.pt2", with_pickle(saved[1], tmp_path / "marker", place))
    with pytest.raises(CheckpointError, match="would run code"):
        detector.load(path)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "target",
    [
        "torch.os.mkdir",
        "_operator.attrgetter",
        "torch.ops.load_library",
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.save.default",
        "torch.ops.aten.add.__class__",
        "torch.ops.aten._reshape_alias.default",
    ],
)
def test_only_tensor_operators_are_called(saved, tmp_path, target):
    program = json.loads(saved[1][PROGRAM])
    marker = {"name": "path", "arg": {"as_string": str(tmp_path / "marker")}, "kind": 1}
    program["graph_module"]["graph"]["nodes"].append({"target": target, "inputs": [marker], "outputs": []})
    with pytest.raises(CheckpointError, match="would run code"):
        detector.load(archived(tmp_path / "m.pt2", saved[1] | {PROGRAM: json.dumps(program)}))
    assert not (tmp_path / "marker").exists()


def test_guards_sizes_and_names_are_never_evaluated(saved, tmp_path):
    module, files = saved
    code = f"open({(tmp_path / 'marker').as_posix()!r}, 'w')"
    program = json.loads(files[PROGRAM].decode().replace('"images"', f'"images={code}"'))
    program["guards_code"] = [code]
    for tensor in program["graph_module"]["graph"]["tensor_values"].values():
        for size in tensor["sizes"]:
            size.get("as_expr", {}).update(expr_str=code)
    assert_computes(archived(tmp_path / "m.pt2", files | {PROGRAM: json.dumps(program)}), module)
    assert not (tmp_path / "marker").exists()
