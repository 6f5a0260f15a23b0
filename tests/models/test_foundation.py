import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from torch.nn.functional import interpolate, layer_norm

from detector.errors import SettingError
from detector.models.foundation import FrozenTransformer, read_foundation
from detector.pixels import LEGACY_PIXELS, PixelFormat
from tests.models.foundations import write_foundation

pytest.importorskip("transformers")


@pytest.fixture
def folder(tmp_path):
    return write_foundation(tmp_path / "vit")[0]


def transformer_of(folder, pixels=LEGACY_PIXELS):
    return FrozenTransformer(read_foundation(str(folder)), pixels)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "pixels", [PixelFormat(), PixelFormat("bgr", (0.1, 0.3, 0.6), (0.2, 0.4, 0.5)), LEGACY_PIXELS]
)
@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers", "dinov3_vit", "vit"])
def test_it_gives_the_saved_models_last_tokens_in_their_places_from_any_pixels(tmp_path, kind, pixels):
    folder, original = write_foundation(tmp_path, kind)
    own = PixelFormat("rgb", (0.2, 0.5, 0.4), (0.3, 0.2, 0.6))
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": own.mean, "image_std": own.std})
    )
    images = 255 * torch.rand(2, 3, 64, 96)
    resized = interpolate(own.convert(images), (63, 98), mode="bilinear")
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    last = original(resized, output_hidden_states=True, **options).hidden_states[-1]

    tokens = transformer_of(folder, pixels).train()(pixels.convert(images))
    assert tokens.shape == (2, 4 * 16, 9, 14)
    assert not tokens.requires_grad
    torch.testing.assert_close(
        tokens[:, -16:].flatten(2).mT, layer_norm(last[:, -9 * 14 :], (16,)), atol=1e-3, rtol=0
    )


def test_its_dropout_stays_off_in_training(folder):
    edit_config(folder, hidden_dropout_prob=0.5)
    transformer, images = transformer_of(folder).train(), torch.rand(1, 3, 64, 64)
    assert torch.equal(transformer(images), transformer(images))


def test_copies_share_the_weights_until_they_convert_them(folder):
    transformer = transformer_of(folder)
    clone = copy.deepcopy(transformer)
    assert [each.data_ptr() for each in clone.buffers()] == [
        each.data_ptr() for each in transformer.buffers()
    ]
    clone.half()
    assert {each.dtype for each in transformer.buffers()} == {torch.float32}
    assert not transformer.state_dict()


def test_code_that_a_folder_brings_or_names_is_not_run(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"}, return_dict=False)
    edit_config(folder, attn_implementation="eager", _attn_implementation_internal="eager")
    transformer = transformer_of(folder)
    transformer(torch.rand(1, 3, 64, 64))
    assert not (tmp_path / "ran").exists()
    assert transformer.vit.config._attn_implementation == "sdpa"
    assert not hasattr(transformer.vit.config, "auto_map")


FAULTS = {
    "no ViT": (lambda folder: edit_config(folder, model_type="resnet"), "resnet.*dinov2"),
    "more blocks": (lambda folder: edit_config(folder, num_hidden_layers=5), "do not fit"),
    "wider blocks": (lambda folder: edit_config(folder, hidden_size=32), "do not fit"),
    "nonsense": (lambda folder: edit_config(folder, hidden_size="wide"), "cannot build"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "no config.json"),
    "broken config": (lambda folder: (folder / "config.json").write_text("{"), "config.json is damaged"),
    "a pickle": (
        lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
        "no model.safetensors",
    ),
    "cut off": (lambda folder: (folder / "model.safetensors").write_bytes(b"123"), "safetensors is damaged"),
}


@pytest.mark.parametrize(("spoil", "message"), FAULTS.values(), ids=FAULTS)
def test_an_unusable_folder_is_refused_with_the_cause(folder, spoil, message):
    spoil(folder)
    with pytest.raises(SettingError, match=message):
        transformer_of(folder)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(SettingError, match="is no folder"):
        read_foundation(str(tmp_path / "missing"))


@pytest.mark.parametrize(("status", "message"), [(404, "Check the name"), (None, "Without a network")])
def test_a_wrong_name_is_told_from_a_hub_that_does_not_answer(monkeypatch, tmp_path, status, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if status:
                self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(SettingError, match=message):
            read_foundation("someone/some-vit")
        server.shutdown()
