import csv
import logging
import re
from base64 import b64decode
from html.parser import HTMLParser
from io import BytesIO

import matplotlib
import numpy as np
import pytest
from PIL import Image

from detector.datasets import load_dataset
from detector.datasets.index import Index, Record
from detector.errors import SettingError
from detector.evaluation import read_results, score
from detector.evaluation.report import Evaluated, canvas, plots, write_report
from detector.evaluation.report.folder import replace_files
from tests.evaluation.scenes import NOWHERE, A, B, C, found, one_image, random_scene
from tests.messages import assert_told

pytestmark = pytest.mark.filterwarnings("error")

AWKWARD = [
    "<script>alert(1)</script>", r"$\nope{x^2$", "_under", "=SUM(A1)", "../a/b", "\"it's\", {{ x }}", "two\nlines",
    "鱼 🐟 \U0010ffff", "W" * 300, "\udcff",
]  # fmt: skip
HISTORY = [
    {"step": 10, "epoch": 1, "loss": 9.0, "iou_loss": 4.0, "obj_loss": 3.0, "cls_loss": 2.0, "l1_loss": 0.0},
    {"step": 10, "epoch": 1, "ap": 0.4, "ap50": 0.6, "val_loss": 7.0, "sources": {"=a": {"ap": 0.4}}},
    {"step": 15, "epoch": 2, "loss": None, "iou_loss": None, "l1_loss": None},
    {"step": 20, "epoch": 2, "loss": 8.0, "iou_loss": 3.0, "obj_loss": 2.0, "cls_loss": 1.0, "l1_loss": 2.0},
    {"step": 20, "epoch": 2, "ap": 0.3, "ap50": 0.5, "val_loss": None},
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self._texts = path.read_text(encoding="utf-8"), [], []
        self.feed(self.source)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._texts.append(data)

    def photos(self):
        encoded = re.findall(r"image/jpeg;base64,([^)]+)", self.source)
        return [np.array(Image.open(BytesIO(b64decode(each)))) for each in encoded]

    def boxes(self):
        marks = (attrs for _, attrs in self.tags if attrs.get("class", "").startswith("box "))
        return [(attrs["title"], attrs["style"].removeprefix("inset: ").partition(";")[0]) for attrs in marks]


def evaluated(index, detections, **options):
    return Evaluated(index, detections, score(index, detections, **options))


def report(folder, index, detections, history=(), **options):
    return Page(write_report(folder, "Pets", {"val": evaluated(index, detections, **options)}, history))


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """Of three cats, one is found, one is called a dog and one is missed. A red one has no label."""
    folder = tmp_path_factory.mktemp("paper")
    picture = Image.new("RGB", (500, 500), "blue")
    picture.paste("red", NOWHERE)
    picture.save(folder / "a.png")
    detections = found((NOWHERE, 0, 0.9), (B, 1, 0.8), (A, 0, 0.6))
    index = one_image([A, B, C], path=folder / "a.png")
    return folder / "report", report(folder / "report", index, [detections], HISTORY, bootstrap=100)


def test_the_tables_hold_what_was_worked_out_on_paper(paper):
    folder, page = paper
    ap = 34 / 101 / 2  # A precision of 1/2, up to a recall of 1/3.
    [summary] = table(folder / "summary.csv")
    expected = {
        "ap": ap,
        "ap_low": ap,
        "threshold": 0.6,
        "precision": 1 / 3,
        "recall": 1 / 3,
        "false_positives": 2,
        "missed": 2,
    }
    assert {key: float(summary[key]) for key in expected} == pytest.approx(expected, abs=1e-6)
    cat, dog = table(folder / "classes.csv")
    assert float(cat["ap50"]) == pytest.approx(ap, abs=1e-6)
    assert float(cat["precision"]) == pytest.approx(0.5, abs=1e-6)
    assert dog["boxes"] == "0"
    assert dog["ap"] == ""
    assert dog["recall"] == ""
    assert dog["false_positives"] == "1"
    lost = {
        row["error"]: float(row["ap50_lost"]) for row in table(folder / "errors.csv") if row["count"] != "0"
    }
    gains = {"class": 67 / 101 * 2 / 3 - ap, "background": 34 / 101 - ap, "miss": 51 / 101 / 2 - ap}
    assert lost == pytest.approx(gains, abs=1e-6)
    cells = {tuple(row.values()) for row in table(folder / "confusion.csv")}
    assert cells == {("cat", "cat", "1"), ("cat", "dog", "1"), ("cat", "", "1"), ("", "cat", "1")}
    assert "mAP 0.168 95%: 0.168 to 0.168" in page.text
    assert_told(page.text, "--conf 0.60", "1 of 3 boxes", "2 false positives")


def test_the_page_needs_no_other_file_and_the_plots_lie_beside_it(paper):
    folder, page = paper
    drawn = {"loss", "ap", "classes", "precision-recall", "f1", "thresholds", "errors", "confusion"}
    assert {path.stem for path in folder.glob("*.png")} == drawn
    sources = [attrs["src"] for tag, attrs in page.tags if tag == "img"]
    embedded = {b64decode(source.removeprefix("data:image/png;base64,")) for source in sources}
    assert embedded == {(folder / f"{name}.png").read_bytes() for name in drawn - {"classes"}}
    assert not re.search(r"href=|url\((?!data:)|@import", page.source)


def test_boxes_lie_over_their_objects(paper):
    _, page = paper
    assert page.boxes() == [
        ("cat: found", "0.00% 90.00% 90.00% 0.00%"),
        ("cat: missed", "0.00% 70.00% 90.00% 20.00%"),
        ("cat: missed", "0.00% 50.00% 90.00% 40.00%"),
        ("cat: background", "60.00% 30.00% 30.00% 60.00%"),
        ("dog: wrong class", "0.00% 70.00% 90.00% 20.00%"),
        ("cat: true positive", "0.00% 90.00% 90.00% 0.00%"),
    ]


def test_history_is_summed_up_and_tabled(paper):
    folder, page = paper
    assert "highest at epoch 1, step 10: 0.400" in page.text
    assert [row["sources/=a/ap"] for row in table(folder / "history.csv")] == ["", "0.4", "", "", ""]


def test_the_training_loss_is_plotted_without_l1_like_the_validation_loss(monkeypatch):
    monkeypatch.setattr(canvas, "png", lambda axes: [line.get_xydata().tolist() for line in axes.lines])
    training, validation, *_ = plots.history_plots(HISTORY)["loss"]
    assert training == [[10, 9], [20, 6]]
    assert validation == [[10, 7]]
    assert plots.history_plots(HISTORY[2:3]) == {}


def test_names_stay_text(tmp_path, caplog):
    records = [Record(name, (500, 500), [A, B], label) for label, name in enumerate(AWKWARD)]
    index = Index.from_records(AWKWARD, records)
    detections = [found((NOWHERE, label, 0.95), (A, label, 0.9)) for label in range(len(AWKWARD))]
    source, script, settings = (
        evaluated(index, detections),
        AWKWARD[0],
        matplotlib.rcParams.copy(),
    )
    with caplog.at_level(logging.WARNING):
        page = Page(write_report(tmp_path, script, {script: source, "../..": source}, facts={script: script}))

    assert not caplog.records
    assert dict.items(matplotlib.rcParams) == dict.items(settings)  # Plain access would pick a backend.
    assert "<script" not in page.source
    assert_told(page.text, *AWKWARD[:6], r"two\nlines", "W" * 300, r"\udcff")
    path = tmp_path / "2-source-classes.csv"
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    assert [row["class"] for row in table(path)] == [*AWKWARD[:3], "'=SUM(A1)", *AWKWARD[4:-1], r"\udcff"]
    cells = [cell for path in tmp_path.glob("*.csv") for row in table(path) for cell in row.values()]
    assert not [cell for cell in cells if cell.startswith("=")]


def test_a_legend_keeps_a_name_that_starts_with_an_underscore():
    axes = canvas.chart("")
    canvas.legend(axes, [(axes.plot([0, 1])[0], "_under")])
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_under"]


def test_a_name_that_a_margin_cannot_hold_is_a_number_there_and_whole_below_the_plot():
    names = canvas.Names(["traffic light", "a\U00013000", "W" * 300, "never drawn " * 9])
    assert [names(label) for label in range(3)] == ["traffic light", "#1 a?", "#2"]
    assert "".join(names.key).replace(" ", "") == "#2" + "W" * 300
    assert canvas.widest(names.key) < canvas.WIDTH
    plain, keyed = (
        np.array(Image.open(BytesIO(canvas.png(canvas.chart(""), key)))) for key in ((), names.key)
    )
    assert keyed[len(plain) :].min() < 100
    assert keyed[-5:].min() == 255


def test_in_a_browser_no_name_is_cut_and_the_class_table_fits(browser, tmp_path):
    long = ["a sign that forbids turning left on weekdays between seven and nine", "no_spaces_" * 9, "cat"]
    index = one_image([A, B, [440, 0, 500, 50]], [0, 2, 1], long)
    browser.get(
        write_report(tmp_path, "Pets", {"val": evaluated(index, [found((NOWHERE, 0, 0.9))])}).as_uri()
    )
    overflowing = """
        const outside = (a, b) => a.left < b.left - 3 || a.right > b.right + 3 || a.top < b.top - 3;
        const captions = [...document.querySelectorAll(".captioned span")].filter(
            each => outside(each.getBoundingClientRect(), each.closest(".view").getBoundingClientRect()));
        const cells = [...document.querySelectorAll("html, .scroll, .name")].filter(
            each => each.scrollWidth > each.clientWidth);
        return [...captions, ...cells].map(each => each.innerText);
    """
    for width in (1400, 1024, 720):
        browser.set_window_size(width, 900)
        assert browser.execute_script(overflowing) == []
    assert {cell.text for cell in browser.find_elements("css selector", ".classes td.name")} == set(long)
    assert long[1] in {each.text for each in browser.find_elements("css selector", ".captioned span")}


@pytest.mark.parametrize("classes", [1, 1000])
def test_plots_keep_their_size_however_many_classes_there_are(tmp_path, classes):
    index, detections = random_scene(0, images=150, classes=classes)
    report(tmp_path, index, detections)
    rows, scores = table(tmp_path / "classes.csv"), score(index, detections)
    assert len(rows) == classes
    assert np.mean([float(row["ap50"]) for row in rows if row["ap50"]]) == pytest.approx(
        scores.ap50, abs=1e-6
    )
    for path in tmp_path.glob("*.png"):
        with Image.open(path) as plot:
            assert max(plot.size) < 1400


@pytest.mark.parametrize(
    ("boxes", "detections", "told"),
    [
        ([A], [], "There are no detections at all"),
        ([A], [([np.nan] * 4, 0, 0.9)], "NaN or infinite: 1 detection."),
        ([A], [([900, 900, 800, 950], 0, 0.9)], "no threshold can be suggested"),
        ([A], [(A, 0, 0.9)], "No image has an error"),
        ([], [(A, 0, 0.9)], "no boxes to find"),
    ],
)
def test_an_evaluation_with_little_to_show_says_so(tmp_path, boxes, detections, told):
    Image.new("RGB", (500, 500)).save(tmp_path / "a.png")
    page = report(tmp_path / "report", one_image(boxes, path=tmp_path / "a.png"), [found(*detections)])
    assert told in page.text
    assert "Training" not in page.text
    assert not re.search(r"\b(nan|None)\b", page.text)


def test_an_unreadable_image_keeps_its_boxes_and_gives_the_reason(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"not a picture")
    page = report(tmp_path / "report", one_image([A], path=tmp_path / "a.jpg"), [found()])
    assert_told(page.text, "cannot be shown", "damaged")
    assert len(page.photos()) == 0
    assert len(page.boxes()) == 1


def test_a_new_report_replaces_the_last_and_nothing_else(tmp_path):
    source = evaluated(one_image([]), [found()])
    write_report(tmp_path, "Before", {"Pets": source, "pets": source}, HISTORY)
    assert {"1-pets-summary.csv", "2-pets-summary.csv", "loss.png"} <= names(tmp_path)
    (tmp_path / "ap.png").unlink()
    (tmp_path / "mine.png").write_text("mine")
    write_report(tmp_path, "After", {"pets": source})
    tables = {f"{name}.csv" for name in ("summary", "classes", "thresholds", "errors")}
    assert names(tmp_path) == {"index.html", "mine.png", *tables}


def test_a_file_that_no_report_wrote_is_not_overwritten(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(SettingError, match=r"would overwrite .*index\.html"):
        replace_files(tmp_path, {"ap.png": b"", "index.html": b""})
    with pytest.raises(SettingError, match="is a file"):
        replace_files(tmp_path / "index.html", {"ap.png": b""})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_list_of_files_reaches_nothing_outside_the_folder(tmp_path):
    (tmp_path / "outside").touch()
    replace_files(tmp_path / "report", {"ap.png": b""})
    (tmp_path / "report" / ".report-files").write_text(f"../outside\n{tmp_path / 'outside'}\nap.png\n")
    replace_files(tmp_path / "report", {})
    assert names(tmp_path) == {"outside", "report"}
    assert names(tmp_path / "report") == set()


def test_cocos_example_results_give_the_published_figures(real_data, tmp_path):
    truth = real_data / "cocoapi" / "instances_val2014_100.json"
    index = load_dataset(truth, annotations={"val": truth}, splits=["val"], need_images=False).splits["val"]
    detections = read_results(truth.with_name("instances_val2014_fakebbox100_results.json"), index)
    page = report(tmp_path, index, detections)
    assert "mAP 0.505" in page.text
    ap50s = [float(row["ap50"]) for row in table(tmp_path / "classes.csv") if row["ap50"]]
    assert np.mean(ap50s) == pytest.approx(0.697, abs=5e-4)
