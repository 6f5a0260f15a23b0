from io import BytesIO

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import example, given
from hypothesis import strategies as st

from detector.datasets import load_dataset
from detector.datasets.images import decode
from detector.datasets.images.decode import IMAGE_SUFFIXES, Header, UnreadableImage, read_header, read_image
from tests.datasets.samples import write

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "AVIF", "GIF"]
NOISE = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
QUADRANTS = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [200, 200, 200]]]).repeat(32, 0).repeat(48, 1)

# How a camera held each way would store an upright picture.
STORED = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def encode(bgr, format, mode="RGB", orientation=None, **options):
    if orientation is not None:
        options["exif"] = PIL.Image.Exif()
        options["exif"][274] = orientation
    file = BytesIO()
    PIL.Image.fromarray(bgr[..., ::-1].copy()).convert(mode).save(file, format, **options)
    return file.getvalue()


def tiff(samples, **options):
    """A TIFF of (height, width, bands) samples."""
    options = {"photometric": "rgb", "planarconfig": "contig"} | options
    if options["planarconfig"] == "separate":
        samples = np.moveaxis(samples, 2, 0)
    tifffile.imwrite(file := BytesIO(), samples, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Writes bytes under an awkward name, whose suffix is usually wrong."""
    path = tmp_path_factory.mktemp("images") / "größe 猫.v2.jpg"

    def save(data):
        path.write_bytes(data)
        return path

    return save


def assert_looks_like(image, expected, within=6):
    assert image.dtype == np.uint8
    assert image.shape == expected.shape
    assert image.flags.c_contiguous is True
    assert np.abs(image - expected.astype(float)).mean() <= within


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"mode": "L"}, {"orientation": 6}], ids=str)
def test_jpegs_give_exactly_opencvs_pixels(tmp_path, options):
    path = tmp_path / "a.jpg"
    path.write_bytes(encode(NOISE, "JPEG", **options))
    np.testing.assert_array_equal(read_image(path), cv2.imread(str(path)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation_is_applied_only_when_asked(saved, format, orientation):
    stored = STORED[orientation](QUADRANTS)
    path = saved(encode(stored, format, orientation=orientation))
    assert read_header(path) == Header(*stored.shape[:2], orientation)
    assert read_header(path).turned_size == QUADRANTS.shape[:2]
    assert_looks_like(read_image(path), QUADRANTS)
    assert_looks_like(read_image(path, apply_exif=False), stored)


@pytest.mark.parametrize(
    "options", [{"orientation": 0}, {"orientation": 9}, {"exif": b"Exif\0\0nonsense"}], ids=str
)
def test_a_meaningless_orientation_is_none(saved, options):
    assert read_header(saved(encode(QUADRANTS, "JPEG", **options))) == Header(64, 96, 1)


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *((format, "RGB") for format in FORMATS),
        *((format, "CMYK") for format in ("JPEG", "TIFF")),
        *((format, "P") for format in ("PNG", "BMP", "TIFF", "GIF")),
        *((format, "RGBA") for format in ("PNG", "BMP", "TIFF", "WEBP", "AVIF")),
    ],
)
def test_colours_survive_every_mode(saved, format, mode):
    assert_looks_like(read_image(saved(encode(QUADRANTS, format, mode))), QUADRANTS)


@pytest.mark.parametrize(("format", "mode"), [("PNG", "L"), ("PNG", "LA"), ("TIFF", "I"), ("TIFF", "F")])
def test_grey_fills_three_channels(saved, format, mode):
    grey = NOISE[..., :1].repeat(3, 2)
    assert_looks_like(read_image(saved(encode(grey, format, mode))), grey, within=0)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_sixteen_bit_files_use_the_sensors_range(saved, suffix, channels, bits):
    deep = np.rint(NOISE[..., :channels] * ((2**bits - 1) / 255)).astype(np.uint16)
    image = read_image(saved(cv2.imencode(suffix, deep)[1].tobytes()))
    assert_looks_like(image, np.broadcast_to(NOISE[..., :channels], NOISE.shape), within=0)


@pytest.mark.parametrize("orientation", STORED)
def test_a_sixteen_bit_colour_tiff_is_turned_like_any_other(saved, orientation):
    stored = STORED[orientation](QUADRANTS)
    path = saved(tiff(stored[..., ::-1] * np.uint16(257), extratags=[(274, "H", 1, orientation)]))
    assert_looks_like(read_image(path), QUADRANTS, within=0)
    assert_looks_like(read_image(path, apply_exif=False), stored, within=0)


@pytest.mark.parametrize(
    "samples",
    [np.uint16([29_000, 29_100, 29_255]), np.int32([-1000, 0, 1550]), np.float32([0, 100 / 255, 1])],
    ids=["thermal", "signed", "fractions"],
)
def test_other_ranges_are_stretched_to_be_seen(saved, samples):
    image = read_image(saved(cv2.imencode(".tiff", samples[None])[1].tobytes()))
    assert image[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.parametrize("depth", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_transparency_shows_grey_unless_alpha_was_never_filled_in(saved, depth):
    bgra = np.uint8([[[255, 0, 0, 255], [255, 0, 0, 51], [255, 0, 0, 0]]]) * depth
    image = read_image(saved(cv2.imencode(".png", bgra)[1].tobytes()))
    assert image.tolist() == [[[255, 0, 0], [142, 91, 91], [114, 114, 114]]]
    assert read_image(saved(cv2.imencode(".png", bgra[:, 2:])[1].tobytes())).tolist() == [[[255, 0, 0]]]


RGB = NOISE[..., ::-1]
INFRARED = np.random.default_rng(1).integers(0, 280, (50, 70, 1)).clip(0, 255).astype(np.uint8)
DEPTHS = {
    "8 bits": lambda samples: samples,
    "12 bits in 16": lambda samples: np.rint(samples * (4095 / 255)).astype(np.uint16),
    "16 bits": lambda samples: samples * np.uint16(257),
    "signed 16 bits": lambda samples: np.rint(samples * (4095 / 255)).astype(np.int16),
    "float": lambda samples: samples / np.float32(255),
    "double to 255": lambda samples: samples.astype(np.float64),
}
BANDS = {
    "RGB": (RGB, {}),
    "RGB and infrared": (np.dstack([RGB, INFRARED]), {"extrasamples": ["unspecified"]}),
    "infrared as alpha": (np.dstack([RGB, INFRARED]), {"extrasamples": ["unassalpha"]}),
    "infrared as premultiplied alpha": (np.dstack([RGB, INFRARED]), {"extrasamples": ["assocalpha"]}),
    "three grey bands": (RGB, {"photometric": "minisblack"}),
    "eight grey bands": (np.dstack([RGB, *[INFRARED] * 5]), {"photometric": "minisblack"}),
}
LAYOUTS = [
    {"planarconfig": planes, "byteorder": order, "bigtiff": big} | segments
    for planes in ("contig", "separate")
    for order, big in [("<", False), (">", False), ("<", True), (">", True)]
    for segments in ({"rowsperstrip": 7}, {"tile": (32, 48)})
]


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("bands", BANDS)
def test_a_tiff_has_the_colours_of_its_8_bit_twin_in_every_layout(saved, depth, bands):
    samples, options = BANDS[bands]
    for layout in LAYOUTS:
        path = saved(tiff(DEPTHS[depth](samples), **options, **layout))
        assert read_header(path) == Header(50, 70)
        np.testing.assert_array_equal(read_image(path), NOISE, str(layout))


@pytest.mark.parametrize("depth", ["8 bits", "16 bits", "float"])
@pytest.mark.parametrize("compression", ["lzw", "zlib", "packbits", "zstd", "lzma"])
def test_a_tiffs_compression_changes_nothing(saved, depth, compression):
    options = {"compression": compression, "predictor": compression in ("lzw", "zlib", "zstd")}
    for layout in LAYOUTS[::3]:
        path = saved(tiff(DEPTHS[depth](RGB), **options, **layout))
        np.testing.assert_array_equal(read_image(path), NOISE, str(layout))


@pytest.mark.parametrize("layout", [{}, {"byteorder": ">", "bigtiff": True}], ids=["classic", "big"])
def test_a_tiffs_colour_space_is_honoured_in_any_container(saved, layout):
    def read(samples, **options):
        return read_image(saved(tiff(samples, planarconfig=None, **options, **layout)))

    grey, rgb = NOISE[..., 0], QUADRANTS[..., ::-1]
    assert_looks_like(read(rgb, compression="jpeg"), QUADRANTS)
    for deepen in (DEPTHS["8 bits"], DEPTHS["16 bits"]):
        assert_looks_like(read(deepen(~grey), photometric="miniswhite"), np.dstack([grey] * 3), within=0)
        inks = np.dstack([~rgb, np.zeros_like(rgb[..., 0])])
        assert_looks_like(read(deepen(inks), photometric="separated"), QUADRANTS, within=0)
    palette = NOISE.reshape(-1, 3)[:256]
    coloured = read(grey, photometric="palette", colormap=palette[:, ::-1].T * np.uint16(257))
    assert_looks_like(coloured, palette[grey], within=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bands", [5, 8])
def test_an_array_of_bands_saved_without_options_is_one_image(saved, bands):
    tifffile.imwrite(file := BytesIO(), np.dstack([RGB, *[INFRARED] * (bands - 3)]))
    np.testing.assert_array_equal(read_image(saved(file.getvalue())), NOISE)


@pytest.mark.parametrize("depth", ["8 bits", "16 bits", "float"])
@pytest.mark.parametrize(("meaning", "blue"), [("unassalpha", 255), ("assocalpha", 51)])
def test_a_tiffs_true_transparency_shows_grey(saved, depth, meaning, blue):
    rgba = np.uint8([[[0, 0, 255, 255], [0, 0, blue, 51], [0, 0, 0, 0]]])
    image = read_image(saved(tiff(DEPTHS[depth](rgba), extrasamples=[meaning])))
    assert image.tolist() == [[[255, 0, 0], [142, 91, 91], [114, 114, 114]]]


def test_a_geotiffs_missing_samples_are_black_and_leave_the_rest_alone(saved):
    samples, expected = DEPTHS["float"](RGB), NOISE.copy()
    samples[:5], expected[:5] = -9999, 0
    path = saved(tiff(samples, extratags=[(42113, "s", 0, "-9999")]))
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize("read", [read_header, read_image])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC"),
        (encode(NOISE, "JPEG2000"), "JPEG 2000"),
        (encode(NOISE, "PDF"), "PDF"),
        (bytes(128) + b"DICM", "DICOM"),
        (b"\n<!DOCTYPE html><svg>", "web page"),
        (b"<?xml version='1.0'?>\n<svg>", "SVG"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (tiff(RGB.astype(np.complex64), photometric="minisblack"), "complex"),
        (tiff(DEPTHS["16 bits"](RGB), photometric="cielab"), "colour space CIELAB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(saved, read, data, cause):
    with pytest.raises(UnreadableImage, match=cause):
        read(saved(data))


@pytest.mark.parametrize("format", ["AVIF", "GIF"])
def test_avif_and_gif_files_are_images_of_a_dataset(tmp_path, format):
    files = {f"a.{format.lower()}": encode(QUADRANTS, format), "a.txt": "0 .5 .5 .2 .2", "classes.txt": "cat"}
    index = load_dataset(write(tmp_path, files)).splits["train"]
    assert index.sizes.tolist() == [[64, 96]]
    assert len(index.boxes) == 1


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("reduction", [2, 4, 8, 16])
def test_reduction_divides_each_side_rounding_up(saved, format, reduction):
    odd = QUADRANTS.repeat(4, 0).repeat(4, 1)[:-1, :-1]
    path = saved(encode(np.rot90(odd), format, orientation=6))
    size = (384 // reduction, 256 // reduction)
    assert_looks_like(
        read_image(path, reduction=reduction), cv2.resize(odd, size, interpolation=cv2.INTER_AREA)
    )


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.001, 0.3, 0.6, 0.95])
def test_a_cut_off_file_is_refused(saved, format, kept):
    data = encode(NOISE, format)
    path = saved(data[: int(len(data) * kept)])
    for read in [read_image] if format in ("PPM", "GIF") else [read_image, read_header]:
        with pytest.raises(UnreadableImage, match=r"猫.*(cut off|damaged)"):
            read(path)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("filler", [b"", bytes(5000)], ids=["short", "zero-filled"])
def test_a_thumbnails_end_does_not_pass_for_the_photos(saved, progressive, filler):
    data = encode(NOISE, "JPEG", comment=encode(NOISE[:8, :8], "JPEG"), progressive=progressive)
    with pytest.raises(UnreadableImage, match="cut off"):
        read_image(saved(data[:-300] + filler))


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9" + b"a video" * 1000], ids=["no end marker", "trailer"])
def test_a_whole_jpeg_may_end_oddly(saved, ending):
    data = encode(NOISE, "JPEG")
    expected = read_image(saved(data))
    np.testing.assert_array_equal(read_image(saved(data[:-2] + ending)), expected)


@pytest.mark.parametrize("read", [read_header, read_image])
def test_each_refusal_names_its_cause(saved, tmp_path, monkeypatch, read):
    def refuses(path, cause):
        with pytest.raises(UnreadableImage, match=cause):
            read(path)

    refuses(tmp_path / "gone.jpg", "gone.jpg: there is no such file")
    refuses(tmp_path, tmp_path.name)
    refuses(saved(b""), "is empty")
    refuses(saved(b"some words"), "not a JPEG")
    refuses(saved(b"P5 60000 60000 255 \0"), "more than 150,000,000 pixels")
    with pytest.warns(PIL.Image.DecompressionBombWarning):
        refuses(saved(b"P5 13000 12000 255 \0"), "more than 150,000,000 pixels")
    monkeypatch.setattr(decode, "MAX_FILE_BYTES", 100)
    refuses(saved(encode(NOISE, "PNG")), "the file is over")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_gives_an_image_or_our_own_error(saved, format):
    original, refusals, shapes = encode(NOISE[:12, :12], format, orientation=6), [], []

    @example({})
    @given(st.dictionaries(st.integers(0, 180), st.integers(0, 255), min_size=1, max_size=4))
    def check(damage):
        data = bytearray(original)
        for position, value in damage.items():
            data[position % len(data)] = value
        path = saved(data)
        try:
            image = read_image(path)
        except UnreadableImage as error:
            refusals.append(str(error).startswith(str(path)))
        else:
            assert image.dtype == np.uint8
            assert image.shape == (*read_header(path).turned_size, 3)
            shapes.append(image.shape)

    check()
    assert set(refusals) == {True}
    assert (12, 12, 3) in shapes, "even the undamaged file was refused"


def test_real_photos_come_out_the_right_way_up(real_data):
    upright, *others = (read_image(path, reduction=8) for path in sorted(real_data.glob("images/exif/*.jpg")))
    assert len(others) == 8
    for image in others:
        assert_looks_like(image, upright)


def test_pngsuite_matches_opencv_where_it_is_opaque(real_data):
    paths = [path for path in (real_data / "images/pngsuite").rglob("*") if path.suffix in IMAGE_SUFFIXES]
    assert len(paths) > 150
    for path in paths:
        image, with_alpha = read_image(path), cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        opaque = np.asarray(PIL.Image.open(path).convert("RGBA"))[..., 3] == 255
        if with_alpha.shape[2:] == (4,):
            opaque &= with_alpha[..., 3] == np.iinfo(with_alpha.dtype).max
        assert np.abs(image - cv2.imread(str(path)).astype(int))[opaque].max(initial=0) <= 1, path
