import os
import subprocess
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import TensorDataset

from detector.data import DataLoader, DataPrefetcher, Fetcher, InfiniteSampler, TrainDataset, YoloBatchSampler
from detector.data.erasing import RandomErasing
from detector.errors import DataError, SettingError
from detector.pixels import LEGACY_PIXELS


def fetch_one(images, targets=None, **options):
    return next(iter(Fetcher([(images, targets)], "cpu", **options)))[0]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_it_normalises_and_casts_without_touching_the_callers_tensor(dtype):
    images = torch.randint(256, (4, 3, 16, 16), generator=torch.Generator().manual_seed(0)).to(dtype)
    before = images.clone()
    black_and_white = fetch_one(torch.tensor([0, 255], dtype=dtype).expand(1, 3, 1, 2))
    imagenet_range = torch.tensor([[-2.1179, 2.2489], [-2.0357, 2.4286], [-1.8044, 2.64]])
    torch.testing.assert_close(black_and_white[0, :, 0], imagenet_range, atol=1e-4, rtol=0)
    torch.testing.assert_close(fetch_one(images, flip_channels=True), LEGACY_PIXELS.convert(images))
    assert fetch_one(images, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert torch.equal(fetch_one(images, normalize=False), images.float())
    assert not torch.equal(fetch_one(images, normalize=False, re_prob=1), images.float())
    assert torch.equal(images, before)


def test_clips_and_single_channels_are_normalised_by_shape():
    clips = fetch_one(
        torch.full((2, 1, 5, 8, 8), 255), normalize_shape=(1, 1, 1, 1, 1), mean=[0.5], std=[0.25]
    )
    assert clips.unique().tolist() == [2]
    with pytest.raises(SettingError, match="normalize_shape"):
        Fetcher([], mean=[0.5], std=[0.5])


def test_it_shows_its_loader_and_wraps_a_prefetcher_without_another():
    loader = TorchLoader(TensorDataset(torch.zeros(6, 3, 4, 4), torch.arange(6)), batch_size=2)
    fetcher = Fetcher(DataPrefetcher(loader, "meta"))
    assert fetcher.dataset == loader.dataset
    assert fetcher.sampler == loader.sampler
    assert len(fetcher) == 3
    assert [images.device.type for images, _ in fetcher] == ["meta"] * 3


@pytest.mark.parametrize(
    ("mode", "values"), [("const", range(1, 2)), ("rand", range(3, 4)), ("pixel", range(50, 10**6))]
)
def test_erasing_fills_as_asked_and_spares_the_first_split(mode, values):
    images = torch.full((6, 3, 48, 64), 255, dtype=torch.uint8)
    clean, erased = fetch_one(images), fetch_one(images, re_prob=1, re_mode=mode, num_aug_splits=3)
    assert torch.equal(erased[:2], clean[:2])
    for image, original in zip(erased[2:], clean[2:], strict=True):
        assert 0.01 < (image != original).float().mean() < 0.36
        assert len(image[image != original].unique()) in values


def test_erasing_follows_its_probability_and_its_seed():
    images = torch.zeros(400, 3, 8, 8)
    fetcher = Fetcher([(images, None)], "cpu", normalize=False, re_prob=0.25)
    [(once, _)], [(next_pass, _)] = fetcher, fetcher
    assert once.flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.07)
    assert torch.equal(once, fetch_one(images, normalize=False, re_prob=0.25))
    assert not torch.equal(once, next_pass)


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_erasing_never_takes_more_than_half_of_an_object(seed, count):
    generator = torch.Generator().manual_seed(seed)
    corner, side = (
        torch.randint(40, (8, 3, 2), generator=generator),
        torch.randint(2, 24, (8, 3, 2), generator=generator),
    )
    targets = torch.cat([torch.zeros(8, 3, 1), corner + side / 2, side], dim=2)
    padded = torch.nn.functional.pad(targets, (0, 0, 0, 2))
    erased = (
        fetch_one(torch.zeros(8, 3, 64, 64), padded, normalize=False, re_prob=1, re_count=count, seed=seed)
        > 0
    )
    assert erased.flatten(1).any(1).sum() >= 6
    for image in range(8):
        for (x, y), (width, height) in zip(corner[image], side[image], strict=True):
            assert erased[image, 0, y : y + height, x : x + width].float().mean() <= 0.5


def test_erasing_never_reads_a_value_on_the_host():
    with FakeTensorMode(allow_non_fake_inputs=True):
        erased = RandomErasing(1, "rand", 2)(torch.empty(2, 3, 32, 32), torch.empty(2, 4, 5), [1, 2], True)
    assert erased.shape == (2, 3, 32, 32)


@pytest.mark.parametrize("re_mode", ["const", "rand", "pixel"])
@pytest.mark.parametrize("options", [{"normalize": False}, {"flip_channels": True}, {"re_prob": 1}])
def test_images_are_channels_last_or_contiguous_as_asked(options, re_mode):
    images = torch.arange(2 * 8 * 8 * 3).to(torch.uint8).view(2, 8, 8, 3).permute(0, 3, 1, 2)
    last, first = (fetch_one(images, channels_last=on, re_mode=re_mode, **options) for on in (True, False))
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert first.is_contiguous()
    assert torch.equal(first, last)


def test_only_copies_to_cuda_are_left_unfinished():
    """MPS reads the source of a non-blocking copy later, when a temporary may have been freed."""
    copies = []

    class WatchCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].is_cpu and "device" in kwargs:
                copies.append(kwargs.get("non_blocking", False))
            return function(*args, **(kwargs or {}))

    with WatchCopies():
        list(Fetcher([(torch.zeros(2, 3, 8, 8), torch.ones(2, 1, 5))], "meta", re_prob=1, re_mode="pixel"))
    assert len(copies) >= 4
    assert not any(copies)


def test_the_mixup_switch_lands_on_the_next_batch_of_running_workers(blocks):
    def fetcher(**options):
        batches = YoloBatchSampler(InfiniteSampler(8), 2, False)
        return Fetcher(DataLoader(TrainDataset(blocks, (64, 64)), batches, **options), "cpu")

    running, always, never = fetcher(num_workers=1), fetcher(), fetcher()
    never.mixup_enabled = False
    batches = iter(running)
    assert torch.equal(next(batches).images, next(iter(always)).images)
    running.mixup_enabled = False
    for batch, on, off in zip(batches, islice(always, 1, 4), islice(never, 1, 4), strict=False):
        assert torch.equal(batch.images, off.images)
        assert not torch.equal(batch.images, on.images)


class MixingCollate:
    mixup_enabled = True

    def __call__(self, samples):
        return torch.zeros(1, 3, 2, 2), self.mixup_enabled


def test_the_mixup_switch_reaches_the_collate_function_in_a_plain_loaders_workers():
    fetcher = Fetcher(TorchLoader(range(20), collate_fn=MixingCollate(), num_workers=1), "cpu")
    batches = iter(fetcher)
    assert fetcher.mixup_enabled is next(batches)[1] is True
    fetcher.mixup_enabled = False
    assert not any(mixed for _, mixed in list(batches)[4:])
    with pytest.raises(SettingError, match="mixup_enabled"):
        Fetcher([]).mixup_enabled = True


@pytest.mark.parametrize("has_run", [False, True])
def test_the_mixup_switch_reaches_the_collate_function_of_our_loader_at_the_next_batch(blocks, has_run):
    dataset, batches = TrainDataset(blocks, (64, 64)), YoloBatchSampler(InfiniteSampler(8), 1, False)
    loader = DataLoader(dataset, batches, collate_fn=MixingCollate(), num_workers=1)
    if has_run:  # Its workers then hold the collate function from before the Fetcher.
        next(iter(loader))
    fetcher = Fetcher(loader, "cpu")
    batches = iter(fetcher)
    for enabled in (True, False, True):
        fetcher.mixup_enabled = enabled
        assert next(batches)[1] is fetcher.mixup_enabled is dataset.mixup_enabled is enabled


@pytest.mark.parametrize("re_mode", ["const", "rand", "pixel"])
@pytest.mark.parametrize("frame_axis", [1, 2])
def test_a_clip_is_prepared_as_each_of_its_frames_would_be(frame_axis, re_mode):
    stills = torch.randint(256, (2, 3, 16, 24), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    clips = TorchLoader(TensorDataset(torch.stack([stills] * 4, frame_axis), torch.arange(2)), 2)
    options = {"re_prob": 1, "re_mode": re_mode, "flip_channels": True}
    shape = (1, 1, 3, 1, 1) if frame_axis == 1 else (1, 3, 1, 1, 1)
    [(erased, _)] = Fetcher(clips, "cpu", normalize_shape=shape, **options)
    clean, expected = fetch_one(stills, flip_channels=True), fetch_one(stills, **options)
    for frame in erased.unbind(frame_axis):
        assert torch.equal(frame != clean, expected != clean)
        assert torch.equal(frame, expected) != (re_mode == "pixel")


def test_batches_without_targets_are_refused_with_the_remedy():
    with pytest.raises(DataError, match="collate_fn"):
        list(Fetcher(TorchLoader([{"image": torch.zeros(3, 4, 4), "label": 0}]), "cpu"))


@pytest.mark.cuda
def test_on_cuda_it_gives_what_the_cpu_gives():
    batch = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8), torch.rand(4, 2, 5) * 16
    [on_gpu], [on_cpu] = (Fetcher([batch], device, re_prob=1, re_mode="rand") for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


@pytest.mark.skipif(
    "DETECTOR_XLA_PYTHON" not in os.environ,
    reason="set DETECTOR_XLA_PYTHON to a Python with torch_xla 2.9 and detector",
)
def test_it_feeds_training_steps_on_xla(shapes):
    environment = os.environ | {"PJRT_DEVICE": "CPU", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [os.environ["DETECTOR_XLA_PYTHON"], Path(__file__).with_name("train_on_xla.py"), shapes]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
