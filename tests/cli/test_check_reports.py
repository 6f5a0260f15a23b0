"""`detector check` on datasets that were rebuilt from public bug reports, or that other tools wrote."""

import re

import numpy as np
import pytest
import tifffile

from detector.datasets import load_dataset
from detector.datasets.images.decode import read_image

# Each folder's exit status, and what the output must say.
OUTCOMES = {
    "avif_in_dataset": (0, "5 images, 5 boxes.*Nothing needed repair"),
    "coco_ignore_flag": (0, "4 images, 4 boxes.*marked to be ignored: 1,"),
    "crowd_masks_all": (2, "All 8 boxes are crowds.*train_on_crowds=true"),
    "crowd_masks_one_class": (0, "2 boxes, 6 crowd boxes.*as CVAT does.*train_on_crowds=true"),
    "csv_bbox_cell": (0, "3 images, 6 boxes"),
    "csv_bbox_cell_c": (0, "3 images, 6 boxes"),
    "csv_misnamed_columns": (2, "looks like xmin, xmax, ymin, ymax"),
    "csv_name_column": (2, "'defect_type', 'name'"),
    "csv_no_header": (0, "3 images, 6 boxes"),
    "csv_open_quote": (2, "line 3 opens a quote"),
    "csv_patient_id": (0, "4 images, 6 boxes"),
    "csv_wide_header": (0, "2 images, 2 boxes"),
    "cvat_tags_skeleton": (0, r"1 class \(cat\)"),
    "folder_of_zips": (2, "set.zip: it is an archive.*unpack"),
    "format_bdd100k": (2, "det_train.json: it is BDD100K.*to use it"),
    "format_crowdhuman_odgt": (2, "annotation_train.odgt: it is CrowdHuman.*to use it"),
    "format_hf_metadata_jsonl": (2, "metadata.jsonl: it is Hugging Face.*to use it"),
    "format_ultralytics_ndjson": (2, "dataset.ndjson: it is Ultralytics.*to use it"),
    "format_visdrone": (2, "train0.txt.*it is VisDrone.*to use it"),
    "jsonmin_older_annotation": (0, "3 images, 6 boxes"),
    "jsonmin_separate_labels": (0, "3 images, 3 boxes"),
    "labelme_embedded_only": (0, "3 images, 6 boxes"),
    "labelstudio_image_list": (2, "a list of 2 images"),
    "labelstudio_nested_choices": (0, "1 image, 1 box"),
    "labelstudio_prefixed_yolo": (0, "1 image, 1 box"),
    "labelstudio_two_images": (0, "6 images, 6 boxes"),
    "labelstudio_exif_stored_size": (0, "4 images, 4 boxes.*EXIF rotation: 4, turned"),
    "mixed_formats_one_folder": (0, "8 images, 8 boxes\n.*6, read too"),
    "oid_toolkit_named_rows": (2, "ptrain0.txt.*it is OIDv4.*to use it"),
    "one_file_split_folders": (0, "train: 4 images, 8 boxes.*val: 2 images, 4 boxes"),
    "prelabels_beat_corrections": (0, "3 images, 6 boxes"),
    "pose_xy_no_kpt_shape": (0, "a box and keypoints.*state kpt_shape"),
    "real_createml": (0, "2 images, 7 boxes"),
    "real_cvat_ellipses_crowd": (0, "23 boxes.*masks from CVAT"),
    "real_labelme3_xml": (2, "shapes.xml: it is LabelMe 3.*to use it"),
    "real_labelme_json": (0, "1 image, 4 boxes"),
    "real_labelstudio_json": (2, "2 of 2 images are missing.*hold 4 boxes"),
    "real_openimages_csv": (2, "100 of 100 images are missing.*hold 273 boxes"),
    "real_via_json": (0, "1 image, 4 boxes.*missing or unreadable: 3,"),
    "real_voc_beside_csv": (0, "2 images, 44 boxes"),
    "swapped_corners": (0, "4 images, 4 boxes.*swapped: 2,"),
    "tiff16_fourth_band": (0, "2 images, 2 boxes.*band 4 of 4"),
    "tiff8_nir_marked_alpha": (0, "1 image, 1 box.*band 4 of 4"),
    "tiff_float_or_multiband": (0, "2 images, 2 boxes.*further bands"),
    "unlisted_label_folder": (0, "2, not read.*val0.txt: it is in none of the splits"),
    "unlabelled_copies": (0, "3 images, 6 boxes\n.*no label file or entry: 3,"),
    "via_demo_attributes": (0, r"\(cat\).*'type'"),
    "via_label_id": (0, r"\(0, 1\).*'label_id'"),
    "via_option_names": (0, r"\(bolt, washer\).*'kind'"),
    "via_same_name": (2, "two images called"),
    "voc_polygon": (0, "4 images, 4 boxes.*Nothing needed repair"),
    "yolo_top_left": (2, "x, y look like the top left corner"),
}


@pytest.fixture
def inputs(real_data):
    if not (real_data.parent / "inputs").is_dir():
        pytest.skip("there is no inputs folder beside DETECTOR_TEST_DATA")
    return real_data.parent / "inputs"


@pytest.mark.parametrize("name", OUTCOMES)
def test_each_folder_gives_its_boxes_or_its_cause(cli, inputs, name):
    status, text = OUTCOMES[name]
    result = cli("check", inputs / name)
    assert result.returncode == status
    assert re.search(text, result.stdout + result.stderr, re.DOTALL)


def test_a_pose_gives_its_box(inputs):
    boxes = load_dataset(inputs / "pose_xy_no_kpt_shape").splits["train"].boxes
    assert boxes.round().tolist() == [[62, 42, 82, 54]] * 4


@pytest.mark.parametrize("name", ["tiff16_fourth_band", "tiff8_nir_marked_alpha", "tiff_float_or_multiband"])
def test_a_tiff_has_the_colours_of_its_8_bit_twin(inputs, name):
    twin = tifffile.imread(inputs / "tiff16_fourth_band/unspecified.tif")[..., 2::-1]
    for file in load_dataset(inputs / name).splits["train"].files:
        np.testing.assert_allclose(read_image(inputs / file), twin, atol=2)
