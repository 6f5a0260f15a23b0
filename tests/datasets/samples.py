"""One small dataset, and the means to write it in every format without the package's own writers."""

import json
from io import BytesIO
from xml.sax.saxutils import escape, quoteattr

import PIL.Image

from detector.datasets.problems import Kind

WIDTH, HEIGHT = 100, 80
CLASSES = ["cat", "dog"]
BOXES = {
    "a": [("cat", 10, 20, 50, 60), ("dog", 40.5, 8, 90, 72)],
    "b": [("dog", 5, 4, 25, 44)],
    "c": [("cat", 60, 40, 80, 56)],
}
TRAIN, VAL = "ab", "c"


def write(root, files):
    """Write a tree of files, each given as bytes, text or JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def picture(seed="a", size=(WIDTH, HEIGHT), orientation=None, format="JPEG"):
    image, buffer = PIL.Image.new("RGB", size, (sum(seed.encode()) * 37 % 256, 90, 200)), BytesIO()
    exif = image.getexif()
    if orientation:
        exif[274] = orientation
    image.save(buffer, format, exif=exif)
    return buffer.getvalue()


def pictures(folder, stems):
    return {f"{folder}/{stem}.jpg": picture(stem) for stem in stems}


def coco(stems="abc", classes=CLASSES, first_id=1):
    rows = [(i, *box) for i, stem in enumerate(stems, first_id) for box in BOXES.get(stem, [])]
    return {
        "images": [
            {"id": i, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for i, stem in enumerate(stems, first_id)
        ],
        "annotations": [
            {"image_id": i, "category_id": classes.index(name) + first_id, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for i, name, x1, y1, x2, y2 in rows
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes, first_id)],
    }


def voc(stem, boxes=None, size=(WIDTH, HEIGHT), extra=""):
    objects = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in (BOXES[stem] if boxes is None else boxes)
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>\n<filename>{escape(stem)}.jpg</filename>{stated}\n{objects}</annotation>\n"


def yolo(stem, boxes=None):
    return "".join(
        f"{CLASSES.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for name, x1, y1, x2, y2 in (BOXES[stem] if boxes is None else boxes)
    )


def cvat(stems="abc", subsets=None, shapes=None):
    def image(stem):
        boxes = "".join(
            f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
            for name, x1, y1, x2, y2 in BOXES[stem]
        )
        subset = f' subset="{subsets[stem]}"' if subsets else ""
        return f'<image name="{stem}.jpg" width="{WIDTH}" height="{HEIGHT}"{subset}>{shapes or boxes}</image>'

    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    images = "\n".join(map(image, stems))
    return f"<annotations>\n<meta><task><labels>{labels}</labels></task></meta>\n{images}</annotations>"


def labelme(stem, shapes=None):
    rectangles = [
        {"label": name, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle", "flags": {}}
        for name, x1, y1, x2, y2 in BOXES[stem]
    ]
    sizes = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return {
        "version": "5.2.1",
        "shapes": shapes or rectangles,
        "imagePath": f"{stem}.jpg",
        "imageData": None,
    } | sizes


def csv(stems="abc"):
    rows = [(f"{stem}.jpg", WIDTH, HEIGHT, *box) for stem in stems for box in BOXES[stem]]
    return "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "".join(
        ",".join(map(str, row)) + "\n" for row in rows
    )


def region(value, type="rectanglelabels", **fields):
    return {
        "type": type,
        "from_name": "label",
        "original_width": WIDTH,
        "original_height": HEIGHT,
        "value": value,
    } | fields


def labelstudio(stems="abc"):
    def value(name, x1, y1, x2, y2):
        percent = {"x": x1, "y": y1 / 0.8, "width": x2 - x1, "height": (y2 - y1) / 0.8}
        return percent | {"rotation": 0, "rectanglelabels": [name]}

    return [
        {
            "annotations": [{"result": [region(value(*box)) for box in BOXES[stem]]}],
            "data": {"image": f"/data/local-files/?d=pets/{stem}.jpg"},
        }
        for stem in stems
    ]


def via(stems="abc"):
    def rectangle(name, x1, y1, x2, y2):
        shape = {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
        return {"shape_attributes": shape, "region_attributes": {"animal": name}}

    return {
        f"{stem}.jpg9": {"filename": f"{stem}.jpg", "regions": [rectangle(*box) for box in BOXES[stem]]}
        for stem in stems
    }


def with_attributes(make):
    """`via()`, with the attributes that `make` gives for each region's class."""
    document = via()
    for each in (each for image in document.values() for each in image["regions"]):
        each["region_attributes"] = make(each["region_attributes"]["animal"])
    return document


def createml(stems="abc"):
    def annotation(name, x1, y1, x2, y2):
        return {
            "label": name,
            "coordinates": {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1},
        }

    return [
        {"image": f"{stem}.jpg", "annotations": [annotation(*box) for box in BOXES[stem]]} for stem in stems
    ]


def labelmes(folder, stems):
    return {f"{folder}/{stem}.json": labelme(stem) for stem in stems}


def vocs(folder, stems):
    return {f"{folder}/{stem}.xml": voc(stem) for stem in stems}


def yolos(folder, stems):
    return {f"{folder}/{stem}.txt": yolo(stem) for stem in stems}


def splitless(format):
    """The whole sample in a format's plainest layout."""
    labels = {
        "coco": lambda: {"result.json": coco()},
        "voc": lambda: vocs("Annotations", "abc"),
        "yolo": lambda: {"data.yaml": "train: images\nnc: 2\nnames: [cat, dog]\n", **yolos("labels", "abc")},
        "cvat": lambda: {"annotations.xml": cvat()},
        "labelme": lambda: labelmes("images", "abc"),
        "csv": lambda: {"boxes.csv": csv()},
        "labelstudio": lambda: {"project.json": labelstudio()},
        "via": lambda: {"via.json": via()},
        "createml": lambda: {"createml.json": createml()},
    }
    return labels[format]() | pictures("images", "abc")


def contents(index):
    """An index in the form of `BOXES`."""
    return {
        index.path(i).stem: [
            (index.classes[label], *box.round(4).tolist())
            for label, box in zip(index.labels[index.rows(i)], index.boxes[index.rows(i)], strict=True)
        ]
        for i in range(len(index))
    }


def expected(stems):
    return {stem: BOXES[stem] for stem in stems}


def counts(dataset):
    """How often each kind of problem was found, without the statements of which fields were used."""
    kinds = {problem.kind for problem in dataset.problems} - {Kind.CLASS_FIELD, Kind.UNUSED_FIELD}
    return {kind: sum(p.times for p in dataset.problems if p.kind is kind) for kind in kinds}
