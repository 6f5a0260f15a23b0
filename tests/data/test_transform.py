import random
import runpy
import sys
import threading
import traceback
from dataclasses import replace
from importlib.util import module_from_spec, spec_from_file_location
from itertools import islice
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

from detector.data import Augmentation, DataLoader, InfiniteSampler, TrainDataset, YoloBatchSampler
from detector.data.dataset import WholeBatches
from detector.data.transform import TransformRunner
from detector.errors import SettingError
from detector.structures import Sample

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SIZE = (96, 128)
NOTHING = Augmentation(mosaic_prob=0, hsv_prob=0, flip_prob=0)


def batches_of(dataset, start=0, stop=4, **options):
    sampler = YoloBatchSampler(InfiniteSampler(8, seed=1), 3, False)
    sampler.set_start_iter(start)
    batches = islice(DataLoader(dataset, sampler, **options), stop - start)
    return [(batch.images.numpy().tobytes(), batch.targets.tolist(), batch.files) for batch in batches]


def samples_of(blocks, transform, count=8, augmentation=NOTHING):
    dataset = TrainDataset(blocks, SIZE, augmentation, transform)
    return [dataset[index] for index in islice(InfiniteSampler(8, shuffle=False), count)]


def stamp_every_generator(sample, rng):
    draws = rng.random(), random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002
    sample.image[0, :4, 0] = np.array(draws) * 256
    sample.targets[:, 3:] *= 1 - draws[0] / 2
    return sample


def test_batches_are_the_same_in_workers_in_threads_and_from_a_late_start(blocks):
    dataset = TrainDataset(blocks, SIZE, transform=stamp_every_generator)
    expected = batches_of(dataset)
    assert expected != batches_of(TrainDataset(blocks, SIZE))
    assert batches_of(dataset, num_workers=2) == expected
    assert batches_of(WholeBatches(dataset, 3)) == expected
    assert batches_of(dataset, start=2) == expected[2:]


EXPERIMENT = """
import torch

class Exp:
    level = 200

    def darken(self, sample, rng):
        return sample.replace(image=sample.image.clip(0, self.level - int(torch.randint(99, ()))))
"""


def test_spawned_workers_get_lambdas_closures_and_methods_that_they_cannot_import(
    blocks, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text(EXPERIMENT)
    module = module_from_spec(spec := spec_from_file_location("not_importable", tmp_path / "mine.py"))
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    method = module.Exp().darken
    dataset = TrainDataset(blocks, SIZE, transform=lambda sample, rng: method(sample, rng))
    cloudpickle.register_pickle_by_value(module)
    try:
        assert batches_of(dataset, num_workers=1, multiprocessing_context="spawn") == batches_of(dataset)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def test_each_generator_draws_anew_for_each_sample_and_the_callers_draws_are_untouched(blocks):
    def global_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    before = global_states()
    stamps = np.array([sample.image[0, :4, 0] for sample in samples_of(blocks, stamp_every_generator, 24)])
    with pytest.raises(ZeroDivisionError):
        samples_of(blocks, lambda sample, rng: 1 / 0)
    assert global_states() == before
    assert all(len(set(column)) > 16 for column in stamps.T)
    assert len({tuple(column) for column in stamps.T}) == 4


def test_a_transform_takes_nothing_from_the_other_draws_and_needs_to_keep_only_pixels_and_targets(blocks):
    def draw_and_rebuild(sample, rng):
        rng.random(100)
        return Sample(sample.image, sample.targets.astype(float))

    plain, transformed = (samples_of(blocks, each, 24, Augmentation()) for each in (None, draw_and_rebuild))
    for one, other in zip(plain, transformed, strict=True):
        assert one.image.tobytes() == other.image.tobytes()
        assert one.targets.tobytes() == other.targets.tobytes()
        assert one.files == other.files
        assert one.seed == other.seed


def test_threads_never_run_a_transform(blocks):
    threads = set()
    dataset = TrainDataset(
        blocks, SIZE, transform=lambda sample, _: threads.add(threading.get_ident()) or sample
    )
    batches_of(WholeBatches(dataset, 3))
    assert threads == {threading.get_ident()}


def test_it_may_return_a_reversed_view_of_a_buffer_that_it_uses_again(blocks):
    buffer = np.empty((*SIZE, 3), np.uint8)

    def mirror(sample, rng):
        buffer[:] = sample.image
        return sample.replace(
            image=buffer[:, ::-1], boxes=abs(sample.boxes[:, [2, 1, 0, 3]] - (128, 0, 128, 0))
        )

    flipped = samples_of(blocks, None, augmentation=replace(NOTHING, flip_prob=1))
    for sample, expected in zip(samples_of(blocks, mirror), flipped, strict=True):
        assert torch.equal(torch.from_numpy(sample.image), torch.from_numpy(expected.image))
        assert sample.targets == pytest.approx(expected.targets, abs=1e-3)


def test_boxes_are_clipped_and_slivers_dropped(blocks):
    boxes = [[-10, 20, 30, 200], [130, 0, 150, 50], [5, 5, 6, 50], [10, 10, 20, 30]]
    [sample] = samples_of(blocks, lambda sample, _: sample.replace(boxes=boxes, labels=[2, 0, 0, 1]), 1)
    assert sample.targets.tolist() == [[2, 15, 58, 30, 76], [1, 15, 20, 10, 20]]
    assert sample.boxes.tolist() == [[0, 20, 30, 96], [10, 10, 20, 30]]
    assert sample.labels.tolist() == [2, 1]
    assert sample.replace(boxes=[], labels=[]).targets.shape == (0, 5)
    with pytest.raises(ValueError, match="1 boxes but 2 labels"):
        sample.replace(boxes=sample.boxes[:1])


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        (lambda s: None, "None, not a Sample"),
        (lambda s: (s.image, s.targets), "a tuple, not a Sample"),
        (lambda s: s.replace(image=s.image / 255), "float64 ndarray"),
        (lambda s: s.replace(image=s.image[..., 0]), r"shape \(96, 128\),"),
        (lambda s: s.replace(image=s.image[:64]), r"\(64, 128, 3\).*\(96, 128, 3\).*resize"),
        (lambda s: replace(s, image=torch.from_numpy(s.image)), "Tensor"),
        (lambda s: replace(s, targets=s.boxes), r"targets .* \(3, 4\)"),
        (lambda s: replace(s, targets=s.targets.tolist()), "targets that are a list"),
        (lambda s: s.replace(boxes=s.boxes * np.nan), "NaN"),
        (lambda s: s.replace(boxes=128 - s.boxes), "negative width"),
        (lambda s: s.replace(labels=s.labels + 1), "class 3, .* 0 to 2"),
        (lambda s: s.replace(labels=s.labels - 1), "class -1"),
        (lambda s: s.replace(labels=s.labels / 2), r"class 0\.5"),
        (lambda s: s.replace(labels=s.labels * np.nan), "class nan"),
    ],
)
def test_a_wrong_result_is_named(blocks, wrong, named):
    with pytest.raises(SettingError, match=f"get_transform returned .*{named}"):
        samples_of(blocks, lambda sample, rng: wrong(sample), 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_shows_the_users_own_line(blocks, workers):
    def broken(sample, rng):
        return sample.image[1000]

    with pytest.raises(IndexError) as caught:
        batches_of(TrainDataset(blocks, SIZE, transform=broken), num_workers=workers)
    assert "return sample.image[1000]" in "".join(traceback.format_exception(caught.value))


def assert_boxes_move_with_their_objects(blocks, transform):
    moved = 0
    for sample, plain in zip(samples_of(blocks, transform, 24), samples_of(blocks, None, 24), strict=True):
        colours = sample.image.astype(int) - sample.image.min(axis=2, keepdims=True)
        if not colours.any():  # The image without objects, or one that was turned grey.
            continue
        moved += not np.allclose(sample.targets, plain.targets, atol=2)
        assert sample.labels.tolist() == [0, 1, 2]
        for label, box in enumerate(sample.boxes):
            ys, xs = np.nonzero(colours[..., label] > 80)
            assert box == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=2.5)
    assert moved >= 5
    dataset = TrainDataset(blocks, SIZE, transform=transform)
    assert batches_of(dataset, start=1, num_workers=2) == batches_of(dataset)[1:]


def test_the_torchvision_example_moves_boxes_reproducibly(blocks):
    example = runpy.run_path(str(Path(__file__).parents[2] / "exps/custom_transform.py"))
    assert_boxes_move_with_their_objects(blocks, example["Exp"]().get_transform())


def test_albumentations_moves_boxes_reproducibly(blocks, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    A = pytest.importorskip("albumentations")
    pipeline = A.Compose(
        [A.VerticalFlip(), A.Affine(scale=(0.6, 0.9), p=0.7), A.RandomBrightnessContrast(0.1, 0.1)],
        A.BboxParams("pascal_voc", label_fields=["labels"], clip=True),
    )

    def augment(sample, rng):
        pipeline.set_random_seed(int(rng.integers(2**32)))
        result = pipeline(image=sample.image[..., ::-1].copy(), bboxes=sample.boxes, labels=sample.labels)
        return sample.replace(
            image=result["image"][..., ::-1], boxes=result["bboxes"], labels=result["labels"]
        )

    assert_boxes_move_with_their_objects(blocks, augment)


def pseudo_labelled():
    targets = np.array([[0, 20, 20, 10, 10], [1, 90, 40, 20, 20], [0, 50, 50, 8, 8]], np.float32)
    return Sample(np.zeros((*SIZE, 3), np.uint8), targets, certainty=np.array([0.9, 0.5, 0], np.float32))


def test_certainty_follows_the_boxes_that_a_transform_moves_or_pushes_out():
    def shift(sample, rng):
        return sample.replace(boxes=sample.boxes + np.array([60, 0, 60, 0]))

    result = TransformRunner(shift, 2)(pseudo_labelled())
    assert result.targets[:, 1].tolist() == [80, 110]
    assert result.certainty.tolist() == pytest.approx([0.9, 0])


def test_pseudo_labels_go_without_a_transform_that_drops_boxes():
    def erase_first(sample, rng):
        sample.image[:] = 255
        return sample.replace(boxes=sample.boxes[1:], labels=sample.labels[1:])

    result = TransformRunner(erase_first, 2)(pseudo_labelled())
    assert not result.image.any()
    np.testing.assert_array_equal(result.targets, pseudo_labelled().targets)
    np.testing.assert_array_equal(result.certainty, pseudo_labelled().certainty)
