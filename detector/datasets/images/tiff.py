"""TIFF files. tifffile reads the samples in any storage layout; what is decided here is which are the colours."""

from typing import IO, Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile

from detector.standalone import PixelRange, as_8_bits, full_scale, on_backdrop

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
"""How a file begins: in either byte order, as classic TIFF or BigTIFF."""

_COLOUR_BANDS: dict[int, int] = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_MOST_BANDS_IN_ROWS = 16
_LEAST_OPAQUE_SHARE = 0.25


class Tiff:
    """The first image of a TIFF file, which must stay open for `samples_as_bgr`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = TiffFile(file)
        self._page = page = self._file.pages.first
        self._bands_in_rows = self._has_a_page_for_each_row()
        self.height, self.width = int(page.imagelength), int(page.imagewidth)
        self.sample_bytes = page.nbytes
        if self._bands_in_rows:
            self.height, self.width = len(self._file.pages), self.height
            self.sample_bytes *= self.height
        self.orientation = page.tags.valueof("Orientation")

    @property
    def is_whole(self) -> bool:
        """Whether every strip or tile lies within the file."""
        segments = zip(self._page.dataoffsets, self._page.databytecounts, strict=False)
        return all(offset + length <= self._file.filehandle.size for offset, length in segments)

    @property
    def is_ordinary(self) -> bool:
        """Whether it is for Pillow, which knows more colour spaces, but no extra bands and only 8 bits."""
        page = self._page
        only_colours = page.samplesperpixel == _COLOUR_BANDS.get(page.photometric, 3)
        if self._bands_in_rows or (self._file.is_bigtiff and self._file.byteorder == ">"):
            return False
        return only_colours and page.dtype in (np.uint8, np.bool_)

    @property
    def is_deep(self) -> bool:
        """Whether its samples are intensities of more than 8 bits."""
        is_coded = self._page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED)
        return self._page.dtype not in (np.uint8, np.bool_) and not is_coded

    @property
    def unsupported(self) -> str:
        """What it holds that `samples_as_bgr` cannot turn into colours, or nothing."""
        page = self._page
        if page.dtype is None or page.dtype.kind == "c":
            return "complex or unknown samples"
        is_jpeg_colour = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        if page.photometric not in _COLOUR_BANDS and not is_jpeg_colour:
            return f"the colour space {getattr(page.photometric, 'name', page.photometric)}"
        if page.compression not in TIFF.DECOMPRESSORS:
            return f"the compression {getattr(page.compression, 'name', page.compression)}"
        return ""

    @property
    def unused(self) -> str:
        """The bands and pages that give no colour, or nothing."""
        page, parts = self._page, []
        bands = page.imagewidth if self._bands_in_rows else page.samplesperpixel
        used = 4 if page.photometric == PHOTOMETRIC.SEPARATED else 3 if bands >= 3 else 1
        if bands > used:
            extra = f"band {bands}" if bands == used + 1 else f"bands {used + 1} to {bands}"
            may_be_alpha = any(page.extrasamples) or (not page.extrasamples and bands == used + 1)
            parts.append(f"{extra} of {bands}" + (", unless it is transparency" if may_be_alpha else ""))
        pages = self._file.pages
        if not self._bands_in_rows and pages.is_multipage and not pages[1].aspage().subfiletype & 5:
            parts.append("the pages after the first")  # Not overviews or masks, which have those two bits.
        return "; ".join(parts)

    def samples_as_bgr(self, pixel_range: PixelRange) -> NDArray[np.uint8]:
        """Return (height, width, 3) BGR pixels as stored. Of three or more bands, the first are red, green and blue."""
        page, samples = self._page, self._samples()
        colour_bands = _COLOUR_BANDS.get(page.photometric, 3)
        rgb = self._colours(samples, pixel_range)
        meanings = page.extrasamples
        if not meanings and page.samplesperpixel == colour_bands + 1:
            meanings = (EXTRASAMPLE.UNASSALPHA,)  # Older writers do not declare their alpha channel.
        for band, meaning in zip(range(colour_bands, samples.shape[2]), meanings, strict=False):
            alpha = samples[..., band : band + 1]
            if meaning == EXTRASAMPLE.UNSPECIFIED or not _is_transparency(alpha):
                continue
            if meaning == EXTRASAMPLE.ASSOCALPHA:  # The colours are already multiplied by it.
                rgb = (rgb * float(full_scale(alpha)) // np.where(alpha > 0, alpha, 1)).clip(0, 255)
            rgb = on_backdrop(rgb.astype(np.uint8), alpha)
            break
        return np.ascontiguousarray(np.broadcast_to(rgb, (self.height, self.width, 3))[..., ::-1])

    def deep_samples(self) -> NDArray[Any]:
        """Return the (height, width, 1 or 3) samples that `samples_as_bgr` scales, if it `is_deep`."""
        return self._intensities(self._samples())

    def _samples(self) -> NDArray[Any]:
        """Return (height, width, bands) samples, whether the file keeps each pixel's bands together or in planes."""
        if self._bands_in_rows:
            return self._file.asarray(maxworkers=1)
        planes = self._page.asarray(squeeze=False, maxworkers=1)[:, 0]
        return np.moveaxis(planes, 0, 2).reshape(self.height, self.width, -1)

    def _colours(self, samples: NDArray[Any], pixel_range: PixelRange) -> NDArray[np.uint8]:
        """Return (height, width, 1) grey or (height, width, 3) RGB."""
        page = self._page
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            return (page.colormap.T[samples[..., 0].astype(np.intp)] >> 8).astype(np.uint8)
        if page.photometric == PHOTOMETRIC.SEPARATED:
            inks = np.rint(samples[..., :4] * (255 / full_scale(samples))).astype(np.uint8)
            return np.asarray(
                PIL.Image.frombytes("CMYK", (self.width, self.height), inks.tobytes()).convert("RGB")
            )
        colours = self._intensities(samples)
        if colours.dtype == np.uint8 and page.bitspersample in (2, 4):
            colours = colours * np.uint8(255 // (2**page.bitspersample - 1))
        colours = as_8_bits(colours, "each" if colours.dtype == np.bool_ else pixel_range)
        return ~colours if page.photometric == PHOTOMETRIC.MINISWHITE else colours

    def _intensities(self, samples: NDArray[Any]) -> NDArray[Any]:
        """Return the grey or RGB bands, with NaN where a deep image states that it has no data."""
        colours, nodata = samples[..., : 3 if samples.shape[2] >= 3 else 1], self._page.nodata
        if nodata and colours.dtype != np.uint8:  # Such as -9999, beside which all else would be white.
            return np.where(colours == nodata, np.float32("nan"), colours)
        return colours

    def _has_a_page_for_each_row(self) -> bool:
        """Tell whether this is a (height, width, bands) array, which `tifffile.imwrite` took for a stack of images."""
        page = self._page
        if not page.is_shaped or page.samplesperpixel > 1 or page.imagewidth > _MOST_BANDS_IN_ROWS:
            return False
        shape = self._file.series[0].shape
        return len(shape) == 3 and shape[1:] == page.shape and shape[2] < min(shape[:2])


def _is_transparency(alpha: NDArray[Any]) -> bool:
    """Tell a mask from a measurement such as near infrared, which many writers mark as alpha.

    Much of what a mask shows is fully opaque, whereas a sensor seldom saturates.
    """
    opaque = np.count_nonzero(alpha == full_scale(alpha))
    return bool(opaque > 0 and opaque >= _LEAST_OPAQUE_SHARE * np.count_nonzero(alpha))
