"""What is not honoured is named, in a warning or an error."""

import re

import pytest

from detector.compat import aliases, load_experiment
from detector.errors import SettingError
from tests.compat.conftest import MACHINE
from tests.compat.snippets import HEAD, data_of, drawn, loader, model


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (loader("perspective=0.001"), "perspective=0.001"),
        (loader(transform="TrainTransform(0.3)"), "p=0.3"),
        (loader(sampler="InfiniteSampler(len(data) // 2)"), "size=11"),
        (loader(sampler="InfiniteSampler(len(data), shuffle=False)"), "InfiniteSampler is not used"),
        (loader(sampler="torch.utils.data.WeightedRandomSampler([1], 1)"), "WeightedRandomSampler"),
        (loader(options="collate_fn=list"), "collate_fn"),
        ("def preprocess(self, inputs, targets, size): pass", "preprocess is never called"),
        (
            "def get_evaluator(self, batch_size, is_distributed): return object()",
            "evaluator object is not run",
        ),
        (model("model.head.use_l1 = True"), "use_l1"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_what_is_not_honoured_is_warned_about(written, datadir, logs, body, named):
    assert len(data_of(load_experiment(written(body, HEAD))).splits["train"]) == 22
    assert [named in line for line in logs] == [True]


@pytest.mark.parametrize(
    ("body", "head", "message"),
    [
        (
            loader("cutout=True"),
            HEAD,
            r"mine.py:6: .*MosaicDetection has no argument 'cutout'.*leave the argument out",
        ),
        (model("YOLOPAFPN(attention=True)"), HEAD, "mine.py:6: .*YOLOPAFPN has no argument 'attention'"),
        ("def get_dataset(self): return COCODataset(jsonfile='a')", HEAD, "Did you mean 'json_file'"),
        (
            "def get_dataset(self): return COCODataset(preproc=TrainTransform())[0]",
            HEAD,
            "mine.py:4: TrainTransform only records its arguments",
        ),
        (
            "def get_dataset(self): return COCODataset().annotations",
            HEAD,
            "mine.py:4: .*no 'annotations' here",
        ),
        ("pass", "from yolox.utils import ModelEMA", "'ModelEMA'.* has no stand-in.*remove the import"),
        (
            loader(transform="TrainTransform(blur=1)"),
            HEAD,
            "mine.py:6: .*TrainTransform has no argument 'blur'",
        ),
        (
            loader(transform="Mine()"),
            HEAD + "\nclass Mine(TrainTransform): __call__ = print",
            "custom Mine",
        ),
        (loader("degrees=400"), HEAD, "mine.py: degrees is 400"),
        ("pass", "from yolox.data import MyForksData", r"mine.py:2: .*'MyForksData'.*beside the experiment"),
        ("pass", "import yolox.tracker", r"mine.py:2: .*yolox.tracker.*beside the experiment"),
        ("def get_model(self): return torch.nn.Linear(1, 1)", "", "not a Linear"),
        (
            model("model.head = Mine(4)"),
            HEAD + "\nclass Mine(YOLOXHead): get_losses = print",
            "Mine overrides get_losses",
        ),
        ("@property\ndef labels(self): return open('absent')", "", "mine.py:5: FileNotFoundError"),
        ("@property\ndef batch_size(self): return 2", "", "mine.py: AttributeError: .*'batch_size'"),
        ("def get_dataset(self): return [1]", "", "list has no pull_item"),
        (
            "def get_dataset(self): return Mine()",
            HEAD + "\nclass Mine(COCODataset): load_image = print",
            "load_image",
        ),
        (
            "def get_dataset(self): return COCODataset('nowhere')",
            HEAD,
            "no .*nowhere/annotations/instances_train",
        ),
        (*drawn("None, [], (), i"), r"pull_item\(0\) must give a BGR image"),
        (*drawn("image, [[1, 1, 9, 9, 4]], (), i"), r"Drawn\[0\] has the class 4"),
        (*drawn("image, [[1, 1, 9, 9 + random.random(), 0]], (), i"), "other boxes at each pull_item"),
        (*drawn("image[99]"), "mine.py:7: IndexError"),
        ("def get_lr_scheduler(self, lr, steps): return lr", "", "update_lr"),
        ("def random_resize(self, *_): return 100, 100", "", "multiples of 32"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_what_cannot_run_is_refused(written, datadir, cli, body, head, message):
    result = cli("train", "-f", written(body, head), "-b", 4, *MACHINE)
    assert result.returncode == 2
    assert re.search(message, result.stderr.splitlines()[-1]), result.stderr


STOCK_CLASSES = dict.fromkeys(
    value for names in aliases._MODULES.values() for value in names.values() if isinstance(value, type)
)


@pytest.mark.parametrize("kind", STOCK_CLASSES, ids=lambda kind: kind.__name__)
def test_a_forks_keyword_gets_a_remedy_on_every_stock_class(kind):
    with pytest.raises(SettingError, match=r"has no argument 'of_a_fork'.*leave the argument out"):
        kind(of_a_fork=True)


@pytest.mark.parametrize("sampler", ["torch.utils.data.SubsetRandomSampler(range(5))", "[0, 1, 2]"])
def test_a_sampler_that_holds_images_back_is_refused(written, datadir, sampler):
    with pytest.raises(SettingError, match="chooses some of the images"):
        data_of(load_experiment(written(loader(sampler=sampler), HEAD)))


@pytest.mark.parametrize(
    ("val", "taught"), [(("kitten", "dog"), "kitten"), (("dog", "bird"), "cat"), (("Dog", "Cat"), "cat")]
)
def test_classes_are_matched_by_position_only_if_no_name_contradicts_it(written, val, taught):
    body = f"""
        def get_dataset(self): return Drawn(("cat", "dog"), 0)
        def get_eval_dataset(self, **options): return Drawn({val}, 1)
    """
    head = """import numpy as np
class Drawn:
    def __init__(self, classes, seed): self.classes, self.seed = classes, seed
    def __len__(self): return 2
    def pull_item(self, i):
        image = np.random.default_rng([self.seed, i]).integers(0, 256, (64, 64, 3), "uint8")
        return image, np.array([[4, 4, 30, 30, 0]]), (64, 64), i
"""
    train = data_of(load_experiment(written(body, head))).splits["train"]
    assert train.classes[train.labels[0]] == taught
