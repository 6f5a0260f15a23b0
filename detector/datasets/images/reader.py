"""A user's function for images that are not files, made to give what a file would hold."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any, TypeAlias

import cloudpickle
import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import tifffile
from numpy.typing import NDArray

from detector.datasets.images.decode import UnreadableImage
from detector.errors import SettingError

Content: TypeAlias = bytes | bytearray | memoryview | PIL.Image.Image | NDArray[Any]
"""An image file's bytes, a PIL image, or pixels as OpenCV has them: grey or BGR."""

_LONGEST_CAUSE = 200
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True, eq=False)
class ImageReader:
    """The `reader` of an index from `load_records`. Pixels are wrapped as files, so one decoder serves for all."""

    functions: Mapping[str, Callable[[str], Content]]
    """For each dataset's root, the function that takes the rest of an image's path."""

    def __call__(self, file: str) -> bytes:
        root = max(filter(file.startswith, self.functions), key=len)
        try:
            with _ONE_AT_A_TIME:
                content = self.functions[root](file.removeprefix(root))
                return _as_file(content)
        except UnreadableImage as error:
            raise UnreadableImage(f"{file}: {error}.") from None
        except Exception as error:  # A store has as many ways to lack an image as it has libraries.
            cause = f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE]
            raise UnreadableImage(f"{file}: `read` raised {cause}".rstrip(".") + ".") from error

    def __or__(self, other: "ImageReader") -> "ImageReader":
        return ImageReader({**self.functions, **other.functions})

    def __reduce__(self) -> tuple[Callable[[bytes], "ImageReader"], tuple[bytes]]:
        """Pickle the functions by value, so that lambdas and closures reach spawned workers too."""
        try:
            return _unpickled, (cloudpickle.dumps(self.functions),)
        except Exception as error:
            raise SettingError(
                f"The function that reads the images cannot be sent to a loader worker ({error}). Open files "
                "and connections inside it, or set data_num_workers=0."
            ) from None


def _unpickled(functions: bytes) -> ImageReader:
    return ImageReader(cloudpickle.loads(functions))


def _as_file(content: object) -> bytes:
    """Return bytes as they are, and pixels without compression: as BMP, or as TIFF where that cannot hold them."""
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content)
    file = BytesIO()
    if isinstance(content, PIL.Image.Image):
        image = PIL.ImageOps.exif_transpose(content) or content
        if image.has_transparency_data:
            image = image.convert("RGBA")
        image.save(file, "BMP" if image.mode in ("L", "RGB") else "TIFF", compression="raw")
        return file.getvalue()
    if not isinstance(content, np.ndarray):
        raise UnreadableImage(
            f"`read` must return bytes, a PIL image or an array, not {type(content).__name__}"
        )
    pixels = content[..., 0] if content.shape[2:] == (1,) else content
    if (
        pixels.ndim < 2
        or pixels.shape[2:] not in ((), (3,))
        or pixels.dtype.kind not in "iuf"
        or not pixels.size
    ):
        raise UnreadableImage(
            f"`read` returned {content.dtype} of shape {content.shape}, but pixels are (height, width) or "
            "(height, width, 3)"
        )
    if pixels.dtype == np.uint8:
        return cv2.imencode(".bmp", pixels)[1].tobytes()
    samples, colours = (pixels[..., ::-1], "rgb") if pixels.ndim == 3 else (pixels, "minisblack")
    tifffile.imwrite(file, samples, photometric=colours, metadata=None)
    return file.getvalue()
