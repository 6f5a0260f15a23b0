"""Telling from the start of a file whether it holds labels, and in which format."""

import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detector.datasets.discovery.columns import find_header
from detector.datasets.discovery.folders import suffix_of
from detector.datasets.parsing import peek, read_bytes
from detector.errors import DataError


class Signature(NamedTuple):
    """How a format's files are recognised."""

    name: str
    suffixes: tuple[str, ...]
    patterns: tuple[str, ...] = ()
    """Regular expressions that must all be found in the file's start."""
    remedy: str = ""
    """What to do with such a file, if the format is not read."""


_JSON, _LINES, _TABLE = (".json",), (".json", ".jsonl", ".ndjson", ".odgt", ".manifest"), (".csv", ".tsv")
_XML, _TEXT = (".xml",), (".txt",)
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_N = r"[-+]?\.?\d[\d.e+-]*"
_IMAGE = r"\.(?i:jpe?g|png|bmp|tiff?|webp|ppm)"
_ROW_WITH_A_BOX = rf"{_IMAGE}\"?[,;\t](.*[,;\t])?({_N}[,;\t]){{3}}{_N}"
_AS_CSV = "write its boxes as a CSV with the columns filename, class, xmin, ymin, xmax and ymax"
_REEXPORT = "export it from that tool as COCO"
_ARCHIVE = Signature("an archive", _ARCHIVES, remedy="unpack it")
_DETECTIONS = Signature("detections", _JSON, (r"\A\[", '"bbox"', '"score"', '"(image_id|file)"'))
_BINARY = Signature(
    "a pickle, array or database",
    (".pkl", ".pickle", ".npy", ".npz", ".h5", ".db", ".sqlite"),
    remedy=_AS_CSV,
)
_LABELS_BY_NAME = re.compile(r"(?i)anno|label|box|truth|(?<![a-z])gt(?![a-z])")
_CSV = Signature("CSV", (*_TABLE, *_TEXT))
UNKNOWN = Signature("an unknown format", (), remedy=f"mend it if it is damaged, or {_AS_CSV}")


def _datumaro(format: str) -> str:
    return f"convert it with Datumaro (datum convert -if {format} -f coco_instances), or {_AS_CSV}"


SIGNATURES = (
    Signature("COCO", _JSON, (r"\A\{", r'"images"\s*:\s*\[|"category_id"\s*:')),
    Signature("LabelMe", _JSON, (r'"(imagePath|imageData|shape_type)"\s*:',)),
    Signature("Label Studio", _JSON, (r'"((rectangle|polygon|ellipse|brush)labels|from_name)"\s*:',)),
    Signature(
        "Label Studio", _JSON, (r'"data"\s*:\s*\{', r'"(annotations|completions|predictions)"\s*:\s*\[')
    ),
    Signature("Label Studio", _JSON, (r"\A\[", r'"original_width"\s*:', r'"(x|points|rle)"\s*:')),
    Signature("VIA", _JSON, (r'"(shape_attributes|file_attributes|_via_settings|_via_img_metadata)"\s*:',)),
    Signature("CreateML", _JSON, (r'"coordinates"\s*:\s*\{', r'"label"\s*:')),
    Signature("CreateML", _JSON, (r'\A\[\s*\{\s*"image(filename)?"\s*:', r'"annotations?"\s*:\s*\[\s*\]')),
    _DETECTIONS,
    Signature(
        "BDD100K's JSON", _JSON, ('"(box2d|poly2d)"',), f"convert it with bdd100k.label.to_coco, or {_AS_CSV}"
    ),
    Signature("Datumaro's JSON", _JSON, ('"dm_format_version"|"label_id"', '"items"'), _datumaro("datumaro")),
    Signature("Cityscapes' polygons", _JSON, ('"imgHeight"', '"polygon"'), _AS_CSV),
    Signature("Supervisely's JSON", _JSON, ('"classTitle"',), _REEXPORT),
    Signature("VoTT's JSON", _JSON, ('"assets?"', '"boundingBox"'), "export it from VoTT as Pascal VOC"),
    Signature("VIA 3's project", _JSON, ('"pid"', '"(vid|xy)"'), _AS_CSV),
    Signature("V7 Darwin's JSON", _JSON, ('"item"', '"slots"'), _REEXPORT),
    Signature("GeoJSON", (".json", ".geojson"), ('"FeatureCollection"',), f"in pixels, {_AS_CSV}"),
    Signature("FiftyOne's JSON", _JSON, ('"labels"', '"bounding_box"'), _REEXPORT),
    Signature("Edge Impulse's labels", (".labels",), ('"boundingBoxes"',), _AS_CSV),
    Signature("Vertex AI's JSON lines", _LINES, ('"imageGcsUri"',), _AS_CSV),
    Signature("Azure ML's JSON lines", _LINES, ('"image_url"', '"topX"'), _AS_CSV),
    Signature("PaliGemma's or Florence's JSON lines", _LINES, ('"suffix"', r"<loc_?\d+>"), _AS_CSV),
    Signature("Labelbox's JSON", _LINES, ('"data_row"|"Labeled Data"',), _AS_CSV),
    Signature("SageMaker's manifest", _LINES, ('"source-ref"',), _AS_CSV),
    Signature("CrowdHuman's ODGT", _LINES, ('"gtboxes"',), _AS_CSV),
    Signature("Hugging Face's metadata", _LINES, ('"file_name"', r'"objects"\s*:'), _AS_CSV),
    Signature(
        "Ultralytics' NDJSON",
        _LINES,
        (r'"type"\s*:\s*"dataset"', '"class_names"'),
        "convert it with Ultralytics' convert_ndjson_to_yolo",
    ),
    Signature("COCO", _JSON, (r"\A\{", r'"annotations"\s*:\s*\[')),
    Signature("CVAT", _XML, (r"<annotations[\s>]",)),
    Signature(
        "LabelMe 3's XML", _XML, (r"<annotation[\s>]", "<(imagesize|deleted)/?>"), _datumaro("label_me")
    ),
    Signature("VOC", _XML, (r"<annotation[\s>/]",)),
    Signature("UA-DETRAC's XML", _XML, (r"<sequence\s", "<(target_list|sequence_attribute)"), _AS_CSV),
    Signature("HRSC2016's XML", _XML, ("<HRSC_Image>",), _AS_CSV),
    Signature("dlib's XML", _XML, ("<dataset>", r"<image\s+file="), _AS_CSV),
    Signature("VIA's CSV", _TABLE, ("region_shape_attributes",), "export it from VIA as JSON"),
    Signature(
        "Label Studio's CSV",
        _TABLE,
        ('(rectangle|polygon)labels|"original_width',),
        "export it from that tool as JSON",
    ),
    Signature(
        "JSON saved as text",
        _TEXT,
        (r'\A(\[\s*)?\{\s*"', r'"(images|annotations|shapes|regions|rectanglelabels)"\s*:'),
        "give it the suffix .json",
    ),
    Signature("XML saved as text", _TEXT, (r"\A<", r"<annotations?[\s>]"), "give it the suffix .xml"),
    _CSV,
    Signature("Google AutoML's CSV", _TABLE, (rf"(?m)^(\w*,)?gs://.*{_IMAGE},[^,]+,{_N},{_N},",), _AS_CSV),
    Signature(
        "a CSV without a header",
        (*_TABLE, *_TEXT),
        (rf"\A.*{_ROW_WITH_A_BOX}",),
        "add a first row that names the columns, such as filename,xmin,ymin,xmax,ymax,class",
    ),
    Signature(
        "Roboflow's table of whole images' classes",
        _TABLE,
        (r"\Afilename, .*\n[^,\n]+(, [01])+\s",),
        "draw boxes and export them",
    ),
    Signature(
        "a CSV whose columns have unknown names",
        _TABLE,
        (_ROW_WITH_A_BOX,),
        "rename them to filename, class, xmin, ymin, xmax and ymax, if that is what they hold",
    ),
    Signature("VisDrone's text", _TEXT, (r"\A(\d+,){4}[01],\d\d?,[012],[012],?\s*(\n|\Z)",), _AS_CSV),
    Signature(
        "MOTChallenge's text",
        _TEXT,
        (rf"\A\d+, ?-?\d+(, ?{_N}){{2}}(, ?\d\d[\d.]*){{2}}, ?{_N}",),
        _datumaro("mot_seq"),
    ),
    Signature("DOTA", _TEXT, (rf"\A(imagesource:|gsd:|({_N}[ \t]+){{8}}(?!nan\b|inf\b)[^\W\d])",)),
    Signature("ICDAR's text", _TEXT, (r"\A(-?\d+, ?){8}[^\d\s.]",), _datumaro("icdar_text_localization")),
    Signature("KITTI's text", _TEXT, (rf"\A[A-Za-z]\S*( +{_N}){{14}}",), _datumaro("kitti_detection")),
    Signature(
        "WIDER FACE's text", _TEXT, (r"\A\S+\.jpg\s*\n\d+\s*\n\d+ \d+ \d+ \d+",), _datumaro("wider_face")
    ),
    Signature("NWPU VHR-10's text", _TEXT, (r"\A(\( *\d+, *\d+\),){2} *\d",), _AS_CSV),
    Signature("bbGt's text", _TEXT, (r"\A% bbGt",), _AS_CSV),
    Signature("BBox-Label-Tool's text", _TEXT, (r"\A\d+\s*\n\d+ \d+ \d+ \d+\s",), _AS_CSV),
    Signature("Keras-YOLO's text", _TEXT, (r"(?i)\A.+\.(jpe?g|png|bmp) (\d+,){4}\d+",), _AS_CSV),
    Signature(
        "OIDv4 ToolKit's text (a class's name and a box in each row)",
        _TEXT,
        (rf"\A[^\W\d][^\n:=]{{0,60}}?( +{_N}){{4}} *\r?(\n|\Z)",),
        _AS_CSV,
    ),
    Signature("YOLO", _TEXT, (r"(?i)\A\d+(\.\d+(e\+0+)?)?([\s,;]+[-+]?[\d.][\d.e+-]*){4}",)),
    Signature("TFRecord", (".tfrecord", ".tfrecords", ".record"), (), _datumaro("tf_detection_api")),
    Signature("Bosch's YAML", (".yaml",), (r"\A- boxes:", r"\bpath:"), _AS_CSV),
    Signature("a shapefile or GeoPackage", (".shp", ".gpkg"), (), f"in pixels, {_AS_CSV}"),
    Signature("Parquet", (".parquet",), (), _AS_CSV),
    Signature("MATLAB's data", (".mat",), (), _AS_CSV),
    Signature("a spreadsheet", (".xlsx", ".xls", ".ods"), (), "if it holds boxes, save it as CSV"),
    UNKNOWN._replace(
        suffixes=(*_LINES, *_XML, *_TABLE),
        patterns=(
            r"""(?im)(^|["<,;\t])(b(nd)?box(es)?|boxes|bounding.?box(es)?|x_?min|polygons?)["> ,;\t\r\n]""",
        ),
        remedy=_AS_CSV,
    ),
    UNKNOWN._replace(
        suffixes=_LINES,
        patterns=(rf'{_IMAGE}"', r'(?i)"(x|x1|left|points|coordinates|rects?|vertices)"\s*:'),
        remedy=_AS_CSV,
    ),
)
"""The first that fits holds. Those without a remedy are read."""

LABEL_SUFFIXES = frozenset(suffix for each in (_ARCHIVE, _BINARY, *SIGNATURES) for suffix in each.suffixes)

_COMMENTS = re.compile(r"\A(#.*\n\s*)+")


def identify(file: Path) -> Signature | None:
    """Return the format of a file that looks like labels, or None for any other file."""
    suffix = ".json" if _is_numbered_json(file) else suffix_of(file.name)
    if suffix in _BINARY.suffixes:
        return _BINARY if _LABELS_BY_NAME.search(file.name) else None
    if suffix not in LABEL_SUFFIXES or (suffix in _ARCHIVES and not os.path.isfile(file)):  # noqa: PTH113
        return None
    if suffix in _ARCHIVES:
        return _ARCHIVE if suffix != ".zip" or _zip_may_hold_labels(file) else None
    # A long list of categories or an embedded image may come before the keys that tell.
    for size in (2**12, 2**20) if suffix in _LINES else (2**12,):
        try:
            start = _COMMENTS.sub("", _start(file, size)) if file.is_file() else ""
        except DataError:
            return UNKNOWN._replace(name="a file that cannot be opened", remedy="check its permissions")
        for signature in SIGNATURES:
            if suffix in signature.suffixes and all(re.search(each, start) for each in signature.patterns):
                if signature is _CSV and not _is_table(start, suffix):
                    continue
                return None if signature is _DETECTIONS else signature
    return None


def has_numbers(file: Path) -> bool:
    """Tell whether a file is text with enough numbers for a box."""
    with suppress(DataError):
        start = peek(file) if file.is_file() else ""
        return "\0" not in start and len(re.findall(r"(?<![\w.])\.?\d[\d.]*", start)) >= 4
    return False


def format_of(file: Path) -> str:
    """Return the name of a label file's format, or nothing for any other file."""
    signature = identify(file)
    return signature.name if signature else ""


def refuse_unread_format(file: Path) -> None:
    """Raise `DataError` if a file is in a format that is known by name but not read."""
    signature = identify(file)
    if signature and signature.remedy and signature.name != UNKNOWN.name:
        raise DataError(f"{file} is {signature.name}, which is not read. To use it, {signature.remedy}.")


def _start(file: Path, size: int) -> str:
    """Return the start of a file, and of a table enough for its header and a row, however wide."""
    start = peek(file, size)
    return peek(file, 2**18) if suffix_of(file.name) in _TABLE and start.count("\n") < 3 else start


def _is_numbered_json(file: Path) -> bool:
    """Tell whether a file is JSON that is named by a number alone, as in Label Studio's target storage."""
    with suppress(DataError):
        return file.name.isdigit() and file.is_file() and read_bytes(file, 1) == b"{"
    return False


def _is_table(start: str, suffix: str) -> bool:
    """Tell whether a file names a box's columns. Notes do so too, so a text file must begin with them."""
    if suffix in _TABLE:
        return find_header(start) is not None
    first = start.partition("\n")[0]
    if re.search(_ROW_WITH_A_BOX, first):
        return find_header(start) is not None
    header = find_header(first) if first[:1].isalpha() else None
    return header is not None and "image" in header.columns


def _zip_may_hold_labels(file: Path) -> bool:
    with (
        suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile),
        zipfile.ZipFile(file) as archive,
    ):
        return any(suffix_of(name) in LABEL_SUFFIXES for name in archive.namelist())
    return True
