import multiprocessing
import os
import pickle
import shutil
import time
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

from detector import resources
from detector.datasets.images import cache as image_cache
from detector.datasets.images.decode import UnreadableImage, read_image
from detector.datasets.images.store import ImageStore
from detector.datasets.images.thumbnails import thumbnails
from detector.datasets.index import Index, Record
from detector.errors import SettingError
from tests.datasets.images.test_decode import encode

LARGEST = (32, 32)
IMAGE_BYTES = 40 * 60 * 3
GIB = 2**30

both_caches = pytest.mark.parametrize("kind", ["ram", "disk"])


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    """Lists the pixel files of this test's caches, which have room whatever the machine has."""
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(image_cache, "SHARED_MEMORY", tmp_path / "shm")
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    leave_room(monkeypatch, GIB)
    return lambda: sorted(tmp_path.rglob("pixels"))


def leave_room(monkeypatch, size):
    def room_left(folder):
        return size - sum(pixels.stat().st_size for pixels in folder.rglob("pixels"))

    monkeypatch.setattr(image_cache, "room_on_disk", room_left)
    monkeypatch.setattr(image_cache, "room_in_shared_memory", room_left)
    monkeypatch.setattr(image_cache, "room_in_memory", lambda: GIB)


@pytest.fixture
def index(tmp_path):
    """Six images of 80×120, which are read at 40×60."""
    paths = [tmp_path / "data" / f"{n}.{'jpg' if n % 2 else 'png'}" for n in range(6)]
    paths[0].parent.mkdir()
    for seed, path in enumerate(paths):
        cv2.imwrite(str(path), noise(80, 120, seed))
    return Index.from_records(["cat"], [Record(path, (80, 120)) for path in paths])


def read_all(store):
    return np.stack([store.read(i) for i in range(len(store.index))])


def cached(store):
    return [i for i in range(len(store.index)) if not store.read(i).flags.writeable]


def one_image(tmp_path, data, stated):
    (tmp_path / "a.jpg").write_bytes(data)
    return Index.from_records(["cat"], [Record(tmp_path / "a.jpg", stated)])


@pytest.mark.parametrize(
    ("size", "largest", "shape"),
    [
        ((20, 30), (64, 64), (20, 30)),
        ((100, 127), (64, 64), (100, 127)),
        ((100, 128), (64, 64), (50, 64)),
        ((301, 90), (64, 64), (76, 23)),
        ((128, 128), (32, 128), (32, 32)),
        ((600, 600), (32, 32), (38, 38)),
    ],
)
def test_images_are_reduced_but_never_below_their_fitted_size(tmp_path, size, largest, shape):
    index = one_image(tmp_path, encode(noise(*size), "JPEG"), size)
    assert ImageStore(index, largest).read(0).shape == (*shape, 3)


def test_pixels_follow_the_labels_orientation(tmp_path):
    turned = one_image(tmp_path, encode(noise(20, 30), "JPEG", orientation=6), (30, 20))
    stored = replace(turned, sizes=np.int32([[20, 30]]), apply_exif=np.array([False]))
    expected = np.rot90(ImageStore(stored, LARGEST).read(0), -1)
    np.testing.assert_array_equal(ImageStore(turned, LARGEST).read(0), expected)


@pytest.mark.parametrize("stated", [(4000, 6000), (1005, 1500), (13, 20)])
def test_a_resized_copy_is_read_at_its_own_size(tmp_path, stated):
    index = one_image(tmp_path, encode(noise(20, 30), "JPEG"), stated)
    np.testing.assert_array_equal(ImageStore(index, LARGEST).read(0), read_image(index.path(0)))


@pytest.mark.parametrize("stated", [(300, 200), (200, 310), (640, 640)])
def test_an_image_of_another_shape_is_refused(tmp_path, stated):
    index = one_image(tmp_path, encode(noise(200, 300), "JPEG"), stated)
    with pytest.raises(UnreadableImage, match=f"a.jpg: it is 300×200 .* for {stated[1]}×{stated[0]}"):
        ImageStore(index, LARGEST).read(0)


def test_an_unknown_cache_is_refused(index):
    with pytest.raises(SettingError, match="'ram', 'disk' or 'off'"):
        ImageStore(index, LARGEST, "gpu")


@both_caches
def test_a_cache_gives_the_same_pixels_without_the_files_and_without_copying(index, kind):
    expected, before = read_all(ImageStore(index, LARGEST)), sorted(index.path(0).parent.iterdir())
    store = ImageStore(index, LARGEST, kind)
    assert sorted(index.path(0).parent.iterdir()) == before
    shutil.rmtree(index.path(0).parent)
    np.testing.assert_array_equal(read_all(store), expected)
    assert np.shares_memory(store.read(3), store.read(3))
    assert len(pickle.dumps(store)) < IMAGE_BYTES
    with pytest.raises(ValueError, match="read-only"):
        store.read(0)[0] = 0


@both_caches
def test_a_cache_short_of_room_holds_a_part_and_grows_later(index, kind, monkeypatch, logs, caches):
    leave_room(monkeypatch, int(2.5 * IMAGE_BYTES))
    ranks = [ImageStore(index, LARGEST, kind) for _ in range(2)]
    assert [cached(store) for store in ranks] == [[0, 1], [0, 1]]
    assert "2 of 6 images" in logs[0]
    assert "no room" in logs[0]
    leave_room(monkeypatch, GIB)
    grown = ImageStore(index, LARGEST, kind)
    assert len(cached(grown)) == 6
    assert [path.stat().st_size for path in caches()] == [6 * IMAGE_BYTES]
    for store in (*ranks, grown):
        np.testing.assert_array_equal(read_all(store), read_all(ImageStore(index, LARGEST)))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("work", [lambda index: ImageStore(index, (800, 800), "disk"), thumbnails])
def test_a_pass_over_large_images_keeps_to_a_budget_of_memory(tmp_path, monkeypatch, suffix, work):
    path, frame = tmp_path / f"a{suffix}", np.zeros((1500, 1000, 3), np.uint8)
    cv2.imwrite(str(path), frame)
    index = replace(Index.from_records(["cat"], [Record(path, frame.shape[:2])] * 8), pixel_range="each")
    monkeypatch.setattr("detector.datasets.images.threads.BUDGET", 2 * frame.nbytes)
    tracemalloc.start()
    try:
        work(index)
        assert tracemalloc.get_traced_memory()[1] < 4 * frame.nbytes
    finally:
        tracemalloc.stop()


def test_a_file_system_that_fills_up_leaves_a_sound_part(index, caches):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    expected = read_all(ImageStore(index, LARGEST))
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(3.5 * IMAGE_BYTES), limits[1]))
    try:
        store = ImageStore(index, LARGEST, "disk")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cached(store) == [0, 1, 2]
    assert caches()[0].stat().st_size == 3 * IMAGE_BYTES
    np.testing.assert_array_equal(read_all(store), expected)


def test_a_cache_that_cannot_be_written_is_done_without(index, monkeypatch, logs):
    monkeypatch.setenv("DETECTOR_CACHE", str(index.path(0)))
    assert cached(ImageStore(index, LARGEST, "disk")) == []
    assert "not cached" in logs[0]


@both_caches
def test_a_damaged_image_fails_alone(index, kind, logs):
    index.path(1).write_bytes(index.path(1).read_bytes()[:900])
    index.path(2).unlink()
    store = ImageStore(index, LARGEST, kind)
    assert "4 of 6 images" in logs[0]
    assert not store.read(5).flags.writeable
    for i in (1, 2):
        with pytest.raises(UnreadableImage, match=index.path(i).name):
            store.read(i)


def test_a_disk_cache_is_kept_until_a_file_changes(index, caches):
    ImageStore(index, LARGEST, "disk")
    built = [(path, path.stat().st_mtime_ns) for path in caches()]
    ImageStore(index, LARGEST, "disk")
    assert [(path, path.stat().st_mtime_ns) for path in caches()] == built

    cv2.imwrite(str(index.path(4)), np.full((80, 120, 3), 7, np.uint8))
    assert (ImageStore(index, LARGEST, "disk").read(4) == 7).all()
    assert len(caches()) == 1
    assert ImageStore(index, (128, 128), "disk").read(4).shape == (80, 120, 3)


@pytest.mark.parametrize("name", ["pixels", "table.npy"])
@pytest.mark.parametrize("size", [0, 100, 10**5])
def test_a_disk_cache_cut_short_or_overgrown_is_mended(index, caches, name, size):
    ImageStore(index, LARGEST, "disk")
    os.truncate(caches()[0].with_name(name), size)
    store = ImageStore(index, LARGEST, "disk")
    assert len(cached(store)) == 6
    assert caches()[0].stat().st_size == 6 * IMAGE_BYTES
    np.testing.assert_array_equal(read_all(store), read_all(ImageStore(index, LARGEST)))


def test_a_cache_deleted_under_a_run_is_done_without(index, caches, logs):
    store = ImageStore(index, LARGEST, "disk")
    caches()[0].unlink()
    np.testing.assert_array_equal(read_all(store), read_all(ImageStore(index, LARGEST)))
    assert "is gone" in logs[-1]


def test_memory_is_freed_with_its_last_user(index):
    first, second = (ImageStore(index, LARGEST, "ram") for _ in range(2))
    del first
    assert len(cached(second)) == 6
    del second
    assert list(image_cache.SHARED_MEMORY.iterdir()) == []


def work(store, results):
    results.put((read_all(store), cached(store)))


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_worker_reads_its_parents_cache_and_leaves_it_in_place(index, caches, method):
    store, context = ImageStore(index, LARGEST, "ram"), multiprocessing.get_context(method)
    expected, results = read_all(store), context.Queue()
    worker = context.Process(target=work, args=(store, results))
    worker.start()
    pixels, from_cache = results.get(timeout=60)
    worker.join()
    image_cache.reclaim_memory()
    np.testing.assert_array_equal(pixels, expected)
    assert len(from_cache) == 6
    assert len(caches()) == 1


def rank(index, shared_memory, barrier, results):
    image_cache.SHARED_MEMORY = shared_memory
    leave_room(pytest.MonkeyPatch(), GIB)
    barrier.wait()
    rank.store = ImageStore(index, LARGEST, "ram")  # Still referenced when the process ends.
    work(rank.store, results)
    while not (shared_memory.parent / "stop").exists():
        time.sleep(0.01)


@pytest.mark.parametrize("killed", [False, True])
def test_ranks_share_one_copy_which_does_not_outlive_them(index, caches, tmp_path, killed):
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    arguments = index, image_cache.SHARED_MEMORY, context.Barrier(2), results
    ranks = [context.Process(target=rank, args=arguments, daemon=True) for _ in range(2)]
    for process in ranks:
        process.start()
    for _ in ranks:
        pixels, from_cache = results.get(timeout=60)
        np.testing.assert_array_equal(pixels, read_all(ImageStore(index, LARGEST)))
        assert len(from_cache) == 6
    assert [path.stat().st_size for path in caches()] == [6 * IMAGE_BYTES]

    for process in ranks if killed else ():
        process.kill()
    (tmp_path / "stop").touch()
    for process in ranks:
        process.join()
    assert len(caches()) == killed
    ImageStore(index, LARGEST)
    assert list(image_cache.SHARED_MEMORY.iterdir()) == []


CGROUPS = {
    "version 2, limited above this group": {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": f"{16 * GIB}\n",
        "sys/fs/cgroup/job/memory.current": f"{14 * GIB}\n",
        "sys/fs/cgroup/job/memory.stat": f"anon 5\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
    },
    "version 1, in a container": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{4 * GIB}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{2 * GIB}\n",
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_a_cgroup_limit_counts_before_the_machines_memory(tmp_path, monkeypatch, files):
    large = resources.psutil.virtual_memory()._replace(total=400 * GIB, available=300 * GIB)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: large)
    assert resources.room_in_memory(tmp_path) == 200 * GIB
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.room_in_memory(tmp_path) == GIB
