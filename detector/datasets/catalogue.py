"""What can be downloaded, and from where."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Remote:
    """One file at its publisher."""

    base_url: str
    path: str
    md5: str | None = None
    renamed: str | None = None
    """For a file whose own name says nothing."""

    @property
    def url(self) -> str:
        return f"{self.base_url}/{self.path}"

    @property
    def name(self) -> str:
        return self.renamed or self.path.rpartition("/")[2]


@dataclass(frozen=True)
class PublicDataset:
    """Archives that unpack into one folder."""

    summary: str
    folder: str
    archives: tuple[Remote, ...]
    contents: tuple[str, ...]
    """The files and folders that are unpacked. The set is complete when all of them are there."""
    root: str = "."
    """The folder within the archives that holds the contents."""


# COCO's host has no certificate for its name, so the checksums are what guards these files.
_COCO = "http://images.cocodataset.org"
_COCO_LABELS = Remote(_COCO, "annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c")
_COCO_TRAIN = Remote(_COCO, "zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2")
_COCO_VAL = Remote(_COCO, "zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80")
_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_YOLOX = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"

DATASETS = {
    "coco": PublicDataset(
        "COCO 2017, train and val",
        "COCO",
        (_COCO_LABELS, _COCO_VAL, _COCO_TRAIN),
        (
            "annotations/instances_train2017.json",
            "annotations/instances_val2017.json",
            "train2017",
            "val2017",
        ),
    ),
    "coco-val": PublicDataset(
        "COCO 2017, val alone",
        "COCO-val",
        (_COCO_LABELS, _COCO_VAL),
        ("annotations/instances_val2017.json", "val2017"),
    ),
    "voc": PublicDataset(
        "Pascal VOC 2007 and 2012 trainval, and 2007 test",
        "VOCdevkit",
        (
            Remote(_VOC, "voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
            Remote(_VOC, "voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
            Remote(_VOC, "voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),
        ),
        tuple(
            f"VOC{year}/{part}"
            for year in (2007, 2012)
            for part in ("Annotations", "ImageSets", "JPEGImages")
        ),
        root="VOCdevkit",
    ),
    "bccd": PublicDataset(
        "BCCD, a few hundred photos of blood cells",
        "BCCD",
        (
            Remote(
                "https://github.com/Shenggan/BCCD_Dataset",
                "archive/refs/heads/master.zip",
                renamed="BCCD_Dataset-master.zip",
            ),
        ),
        ("Annotations", "ImageSets", "JPEGImages"),
        root="BCCD_Dataset-master/BCCD",
    ),
}

WEIGHTS = {
    model: Remote(_YOLOX, f"yolox_{model.removesuffix('53')}.pth")
    for model in ("nano", "tiny", "s", "m", "l", "x", "darknet53")
}
