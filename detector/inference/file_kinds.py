"""Telling videos from images by their content, since recorders use many suffixes and files get renamed."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import PIL.Image

from detector.datasets.images.decode import IMAGE_SUFFIXES

_VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".ts", ".wmv", ".flv", ".3gp"}
)
_VIDEO_STARTS = (
    rb"\0.{3}(ftyp(?!.{0,40}(avi[fs]|mif1|msf1)|hei|crx|M4[ABP])|moov|mdat|wide|styp)",  # MP4 and QuickTime
    rb"RIFF.{4}AVI |\x1aE\xdf\xa3|0&\xb2u\x8ef\xcf\x11|FLV\x01",  # AVI, Matroska and WebM, ASF, FLV
    rb"OggS.{0,200}(theora|fishead)|\x06\x0e\+4\x02\x05|\.RMF|DKIF|DHAV|YUV4MPEG2|\x1f\x07\0[\x3f\xbf]",  # Rarer ones
    rb"(.{4})?(G[\0-\x1f\x40-\x5f].{186}(.{4})?){4}",  # MPEG transport streams
    rb"\0\0\0?\x01[\xba\xb3\xb0\x09\x27\x47\x67\x40\x46]",  # MPEG program streams; bare MPEG, H.264 and H.265
    rb"(?i:\s*--[^\n]*\n[^\xff]*content-type: *image/jpeg)",  # Motion JPEG as a camera serves it
)
_VIDEO = re.compile(b"|".join(_VIDEO_STARTS), re.DOTALL)
_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF.{4}WEBP", re.DOTALL)
_NEXT_JPEG = re.compile(rb"\xff\xd9\0{0,16}\xff\xd8\xff")
_HEAD_BYTES, _LARGEST_JPEG_FRAME = 1024, 2**23


def kind_of(file: Path) -> Literal["image", "video"] | None:
    """Return what a file is, or None if neither its content nor its suffix says that it is an image or a video."""
    suffix, head = file.suffix.lower(), _start_of(file, _HEAD_BYTES)
    if _VIDEO.match(head) or _is_animated(file, head):
        return "video"
    if suffix in IMAGE_SUFFIXES:  # Searching every photo for a second frame would read it twice.
        return "image"
    if head.startswith(b"\xff\xd8"):
        start = _start_of(file, _LARGEST_JPEG_FRAME)
        if _NEXT_JPEG.search(start) and b"MPF\0" not in start:  # A photo lists its further images under MPF.
            return "video"
    if suffix in _VIDEO_SUFFIXES:
        return "image" if _IMAGE.match(head) else "video"
    return None


def _start_of(file: Path, size: int) -> bytes:
    """Whatever keeps a file from being read is told when its turn comes."""
    with suppress(OSError):
        if file.is_file():  # A pipe would block, and lose what is read.
            with file.open("rb") as opened:
                return opened.read(size)
    return b""


def _is_animated(file: Path, head: bytes) -> bool:
    if head.startswith(b"GIF8") or (head.startswith(b"\x89PNG") and b"acTL" in head):
        with suppress(Exception), PIL.Image.open(file, formats=("GIF", "PNG")) as image:
            return bool(getattr(image, "is_animated", False))
    return False
