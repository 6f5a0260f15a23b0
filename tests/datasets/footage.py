"""Drawn photos, clips and fixed cameras, and folders of them."""

import cv2
import numpy as np

from tests.datasets.samples import write


def scene(seed, size=(320, 240)):
    """Noise with a photo's spectrum: large forms are stronger than small ones."""
    rng, stretch = np.random.default_rng(seed), max(size[0] // size[1], 1)
    layers = [
        cv2.resize(rng.normal(0, 22, (n, n * stretch, 3)), size, interpolation=cv2.INTER_CUBIC)
        for n in (3, 7, 15, 31)
    ]
    return (128 + sum(layers)).clip(0, 255).astype(np.uint8)


def jpeg(image, quality=90):
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def photo(seed):
    return scene(seed, (96, 96))


def clip(seed, frames, step=2):
    """A camera that pans by `step` of its 96 pixels a frame."""
    wide = scene(seed, (96 + step * frames, 96))
    return [wide[:, i * step : i * step + 96] for i in range(frames)]


def fixed_camera(frames, seed=0):
    """One view, with a small object in another place in each frame."""
    view, places = photo(seed), np.random.default_rng(seed).permutation(400)[:frames].tolist()
    return [cv2.circle(view.copy(), (8 + 4 * (i % 20), 8 + 4 * (i // 20)), 3, (255,) * 3, -1) for i in places]


def with_object(view, x, y, side, contrast):
    """A view in which one square is brighter."""
    frame = view.copy()
    frame[y : y + side, x : x + side] = cv2.add(view[y : y + side, x : x + side], (contrast,) * 3 + (0,))
    return frame


def yolo(root, images, label=lambda name: 0):
    """Write a box for each image, which is given as pixels or as a file's bytes."""
    files = {name: image if isinstance(image, bytes) else jpeg(image) for name, image in images.items()}
    labels = {name.replace(".jpg", ".txt"): f"{label(name)} .5 .5 .2 .2" for name in images}
    return write(root, files | labels | {"classes.txt": "cat\ndog\neel"})
