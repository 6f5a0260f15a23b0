"""Image files to BGR pixels. libjpeg-turbo decodes photos, for speed; Pillow reads headers and the other formats."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from detector.datasets.images import tiff
from detector.datasets.images.tiff import Tiff
from detector.errors import DataError
from detector.images import Image, Size
from detector.standalone import PixelRange, as_bgr

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif"}
    | {".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm"}
)
UNREAD_IMAGE_SUFFIXES = frozenset(
    {".heic", ".heif", ".jxl", ".jp2", ".dcm", ".dicom", ".exr", ".psd"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw"}  # Cameras' raw files.
)
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**30
MAX_SAMPLE_BYTES = 2**31

# Content decides the format, not the suffix. Pillow's other plugins stay away from users' files.
_FORMATS = ("PNG", "BMP", "GIF", "PPM", "WEBP", "AVIF")
_CONVERT = "which cannot be read. Convert it to JPEG or PNG"
_DOWNLOAD = "not an image. Download it again"
# How other files that pass for images begin.
_OTHER_CONTENT = {
    rb".{4}ftyp(?!.{0,40}avi[fs])(hei|hev|mif1|msf1)": f"a HEIC image, {_CONVERT}",
    rb"\xff\x0a|.{4}JXL ": f"a JPEG XL image, {_CONVERT}",
    rb"\xff\x4f\xff\x51|.{4}jP  ": f"a JPEG 2000 image, {_CONVERT}",
    rb".{4}ftypcrx|FUJIFILMCCD|IIR[OS]|IIU\0": f"a camera's raw file, {_CONVERT}",
    rb"8BPS": f"a Photoshop file, {_CONVERT}",
    rb"v/1\x01|#\?RADIANCE": f"an OpenEXR or Radiance image, {_CONVERT}",
    rb".{128}DICM": f"a DICOM file, {_CONVERT}",
    rb"%PDF": f"a PDF document, {_CONVERT}",
    rb"(?i)\s*<(!doctype html|html)": f"a web page, {_DOWNLOAD}",
    rb"\s*(<.*)?<svg": f"an SVG drawing, {_CONVERT}",
    rb"version https://git-lfs": "a Git LFS pointer, not an image. Run `git lfs pull`",
}
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_JPEG_SCALES = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
_STRIP_ROWS = 256
_PARSER_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    EOFError,
    ArithmeticError,
    RuntimeError,
    struct.error,
)
_TOO_MANY_PIXELS = f"it has more than {MAX_PIXELS:,} pixels. Cut it into tiles or shrink it"


class UnreadableImage(DataError):
    """An image is missing, damaged, too large, or not the one that its labels describe."""


@dataclass(frozen=True)
class Header:
    """An image's size as stored, and the EXIF orientation (1–8) that turns it the right way up."""

    height: int
    width: int
    orientation: int = 1
    unused: str = field(default="", compare=False)
    """What the file holds besides the picture that is decoded."""

    @property
    def turned_size(self) -> Size:
        """The (height, width) once the EXIF orientation is applied."""
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)


def read_header(path: Path) -> Header:
    """Read an image's size and orientation, and check that it is whole, without decoding it."""
    with _naming_errors(path):
        _check_file_size(path.stat().st_size)
        with path.open("rb") as file:
            return _inspect(file)[1]


def read_image(
    path: Path, *, apply_exif: bool = True, reduction: int = 1, pixel_range: PixelRange = "each"
) -> Image:
    """Decode a file to (height, width, 3) BGR uint8.

    `reduction`, a power of two, divides each side, rounding up. Raises `UnreadableImage`.
    """
    return EncodedImage(path).decode(apply_exif=apply_exif, reduction=reduction, pixel_range=pixel_range)


def is_deep_file(path: Path) -> bool:
    """Tell from its header alone whether a file's samples have more than 8 bits."""
    with _naming_errors(path), path.open("rb") as file:
        return _is_deep(_open(file))


def from_pillow(image: PIL.Image.Image, pixel_range: PixelRange = "each") -> Image:
    """Convert a Pillow image to (height, width, 3) BGR uint8, as its file would be. It is not turned."""
    return as_bgr(_pillow_decode(image), pixel_range)


class EncodedImage:
    """A file read once, so that its header can decide how it is decoded. Given `data`, `path` only names it."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        self._path = path
        with _naming_errors(path):
            _check_file_size(path.stat().st_size if data is None else len(data))
            self.data = path.read_bytes() if data is None else data
            self._picture, self.header = _inspect(BytesIO(self.data))
        self.is_deep = _is_deep(self._picture)

    def decode(self, *, apply_exif: bool, reduction: int, pixel_range: PixelRange = "each") -> Image:
        """Return (height, width, 3) BGR uint8 pixels, as `read_image` does."""
        if reduction < 1 or reduction.bit_count() != 1:
            raise ValueError(f"reduction must be a power of two, not {reduction}.")
        header = self.header
        with _naming_errors(self._path):
            pixels = self._stored_pixels(reduction, pixel_range)
        height, width = -(-header.height // reduction), -(-header.width // reduction)
        if pixels.shape[:2] != (height, width):
            pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        return _turn(pixels, header.orientation if apply_exif else 1)

    def deep_samples(self) -> NDArray[np.float32]:
        """Return the unscaled colour samples of an image that `is_deep`."""
        with _naming_errors(self._path):
            if isinstance(self._picture, Tiff):
                return self._picture.deep_samples().astype(np.float32)
            return np.atleast_3d(_deep_decode(self._picture, self.data))[..., :3].astype(np.float32)

    def _stored_pixels(self, reduction: int, pixel_range: PixelRange) -> NDArray[Any]:
        """Not turned, and reduced only as far as the decoder can do so for free."""
        image = self._picture
        if isinstance(image, Tiff):
            return self._stored_tiff_pixels(image, pixel_range)
        if isinstance(image, JpegImageFile) and image.mode != "CMYK":
            data = self.data if self.data.endswith(_JPEG_END) else self.data + _JPEG_END
            if reduction == 1:  # The same libjpeg-turbo, but OpenCV would hold the pixels twice.
                with suppress(imagecodecs.Jpeg8Error):  # OpenCV gives what comes before a fault.
                    return imagecodecs.jpeg8_decode(data, outcolorspace=imagecodecs.JPEG8.CS.EXT_BGR)
            return _opencv_decode(data, _JPEG_SCALES[min(reduction, 8)] | cv2.IMREAD_IGNORE_ORIENTATION)
        return as_bgr(_deep_decode(image, self.data), pixel_range) if self.is_deep else from_pillow(image)

    def _stored_tiff_pixels(self, image: Tiff, pixel_range: PixelRange) -> NDArray[Any]:
        if image.is_ordinary:
            with suppress(OSError, *_PARSER_ERRORS):  # Pillow lacks some layouts and compressions.
                # It turns a TIFF unasked.
                turned = from_pillow(PIL.Image.open(BytesIO(self.data), formats=["TIFF"]))
                return _turn(turned, {6: 8, 8: 6}.get(self.header.orientation, self.header.orientation))
        _refuse_unsupported(image)
        return image.samples_as_bgr(pixel_range)


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    """Whatever goes wrong in a decoder becomes one kind of error, which names the file."""
    try:
        yield
    except UnreadableImage as error:
        cause = str(error)
    except FileNotFoundError:
        cause = "there is no such file"
    except PIL.Image.DecompressionBombError:
        cause = _TOO_MANY_PIXELS
    except (OSError, cv2.error, *_PARSER_ERRORS) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut off ({error})"
    else:
        return
    raise UnreadableImage(f"{path}: {cause}.") from None


def _check_file_size(size: int) -> None:
    if size == 0:
        raise UnreadableImage("the file is empty")
    if size > MAX_FILE_BYTES:
        raise UnreadableImage(f"the file is over {MAX_FILE_BYTES >> 30} GiB. Cut it into tiles or shrink it")


def _inspect(file: IO[bytes]) -> tuple[ImageFile | Tiff, Header]:
    image = _open(file)
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(_TOO_MANY_PIXELS)
    if not (image.is_whole if isinstance(image, Tiff) else _is_whole(image, file)):
        raise UnreadableImage("the file is cut off. Copy or download it again")
    return image, Header(image.height, image.width, _orientation(image), _unused(image))


def _open(file: IO[bytes]) -> ImageFile | Tiff:
    start = file.read(512)
    file.seek(0)
    if start.startswith(tiff.SIGNATURES):
        return _open_tiff(file)
    try:
        # Photos skip Pillow's search for the format, which tells when 100,000 are indexed.
        return (
            JpegImageFile(file) if start.startswith(_JPEG_START) else PIL.Image.open(file, formats=_FORMATS)
        )
    except (PIL.UnidentifiedImageError, RuntimeError, SyntaxError):
        for pattern, content in _OTHER_CONTENT.items():
            if re.match(pattern, start, re.DOTALL):
                raise UnreadableImage(f"it is {content}") from None
        raise UnreadableImage(
            "it is damaged, or not a JPEG, PNG, WebP, AVIF, GIF, TIFF, BMP or PPM image"
        ) from None


def _open_tiff(file: IO[bytes]) -> Tiff:
    image = Tiff(file)
    if min(image.height, image.width) < 1:
        raise UnreadableImage("it is damaged: it states no size")
    if not image.is_ordinary:
        _refuse_unsupported(image)
    if image.sample_bytes > MAX_SAMPLE_BYTES:
        raise UnreadableImage(
            f"its samples take over {MAX_SAMPLE_BYTES >> 30} GiB. Cut it into tiles, or keep three bands"
        )
    return image


def _refuse_unsupported(image: Tiff) -> None:
    if image.unsupported:
        raise UnreadableImage(f"it is a TIFF with {image.unsupported}, {_CONVERT}")


def _orientation(image: ImageFile | Tiff) -> int:
    orientation = None
    if isinstance(image, Tiff):
        orientation = image.orientation
    elif "exif" in image.info:  # Not `getexif`, which decodes a whole PNG to look for it.
        with suppress(OSError, *_PARSER_ERRORS):
            exif = PIL.Image.Exif()
            exif.load(image.info["exif"])
            orientation = exif.get(Tag.Orientation)
    return int(orientation) if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _unused(image: ImageFile | Tiff) -> str:
    if isinstance(image, JpegImageFile):
        return ""
    with suppress(OSError, *_PARSER_ERRORS):  # Damage past the first picture does no harm.
        if isinstance(image, Tiff):
            return image.unused
        if getattr(image, "is_animated", False):
            return "the frames after the first"
    return ""


def _is_whole(image: ImageFile, file: IO[bytes]) -> bool:
    """Whether the file goes on as far as its format says. WebP is checked as it is opened."""
    header_end = file.tell()
    size = file.seek(0, 2)

    def holds(marker: bytes) -> bool:
        # Usually last, but phones append whole videos. An EXIF thumbnail's marker must not count.
        for start in (max(size - 64, header_end), header_end):
            file.seek(start)
            if marker in file.read():
                return True
        return False

    if isinstance(image, JpegImageFile):
        return holds(_JPEG_END) or _lacks_only_its_end_marker(file)
    if image.format == "AVIF":
        return _end_of_boxes(file, size) <= size
    if image.format == "BMP":
        tile: Any = image.tile[0]
        decoder, _, offset, (_, row_bytes, *_) = tile
        return decoder != "raw" or offset + row_bytes * image.height <= size
    return image.format != "PNG" or holds(b"IEND")


def _end_of_boxes(file: IO[bytes], size: int) -> int:
    """Return where an AVIF file should end. It is a row of boxes, each of which begins with its length."""
    end = 0
    while end + 8 <= size:
        file.seek(end)
        length, kind = struct.unpack(">I4s", file.read(8))
        end += length
        if length < 8 or kind == b"mdat":  # 0 and 1 are no lengths, and the pixels are all that matters.
            break
    return end


def _lacks_only_its_end_marker(file: IO[bytes]) -> bool:
    """Some cameras omit it. Every pixel is there if what comes next makes no difference to the picture."""
    file.seek(0)
    data = file.read().rstrip(b"\0")  # An interrupted download often ends in zeros.
    first, second = (
        PIL.Image.open(BytesIO(data + filler + _JPEG_END), formats=["JPEG"]).tobytes()
        for filler in (b"", bytes(range(1, 255)))
    )
    return first == second


def _is_deep(image: ImageFile | Tiff) -> bool:
    if isinstance(image, Tiff):
        return image.is_deep
    return image.mode.startswith(("I", "F")) or (
        image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[:1])
    )


def _deep_decode(image: ImageFile, data: bytes) -> NDArray[Any]:
    # Of a colour sample, Pillow would keep the high byte, which is nearly black for 12 bits in 16.
    return _opencv_decode(data, cv2.IMREAD_UNCHANGED) if "RGB" in image.mode else _pillow_decode(image)


def _opencv_decode(data: bytes, flags: int) -> NDArray[Any]:
    # From memory, because `imread` cannot open non-ASCII paths on Windows.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise UnreadableImage("its pixels are damaged. Copy or download it again")
    return pixels


def _pillow_decode(image: PIL.Image.Image) -> NDArray[Any]:
    """Grey, BGR or BGRA, like OpenCV's."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    mode, to_opencv = (
        ("RGBA", cv2.COLOR_RGBA2BGRA) if image.has_transparency_data else ("RGB", cv2.COLOR_RGB2BGR)
    )
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    for top in range(0, image.height, _STRIP_ROWS):  # Each step copies, so a huge image goes in strips.
        strip = image.crop((0, top, image.width, min(top + _STRIP_ROWS, image.height)))
        colours = np.asarray(strip if strip.mode == mode else strip.convert(mode))
        cv2.cvtColor(colours, to_opencv, dst=pixels[top : top + _STRIP_ROWS])
    return pixels


def _turn(pixels: NDArray[Any], orientation: int) -> Image:
    if orientation >= 5:
        pixels = cv2.transpose(pixels)
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)  # As `cv2.flip` numbers them.
    return np.ascontiguousarray(pixels if axis is None else cv2.flip(pixels, axis))
