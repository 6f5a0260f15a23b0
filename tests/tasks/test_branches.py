import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from detector.checkpoint import Checkpoint
from detector.checkpoint.weights import load_for_fine_tuning
from detector.exp.task import add_branch
from detector.losses import Objective, YOLOXLoss
from detector.models import Architecture, build_model
from detector.models.branch import Positives
from detector.structures import Batch
from detector.tasks import Skeleton, task_named
from detector.tasks.masks.branch import _spread

COLUMNS = {"rotated": (5,), "keypoints": (3, 3), "masks": (32, 32)}
each_task = pytest.mark.parametrize("task", COLUMNS)


def network(task="boxes", seed=0):
    torch.manual_seed(seed)
    model = build_model(Architecture(0.33, 0.0625), 2)
    add_branch(model, task_named(task, Skeleton.of(3)))
    return model


def batch_of(task, counts, side=64):
    generator, rows = torch.Generator().manual_seed(0), (len(counts), max(*counts, 1))
    targets = torch.rand(*rows, 5, generator=generator) * torch.tensor([0, side, side, 20, 20]) + 1
    shapes = torch.rand(*rows, *COLUMNS[task], generator=generator).round()
    if task == "rotated":
        shapes = torch.cat([targets[..., 1:], shapes[..., :1]], dim=2)
    real = torch.arange(rows[1]) < torch.tensor(counts)[:, None]
    targets[~real], shapes[~real] = 0, 0
    images = 255 * torch.rand(len(counts), 3, side, side, generator=generator)
    return Batch(images, targets, torch.tensor(counts), shapes=shapes, final_phase=True)


@each_task
def test_a_box_checkpoint_fits_whole_and_finds_the_same_boxes(task, logs):
    boxes, model = network().eval(), network(task, seed=1).eval()
    checkpoint = Checkpoint(boxes.state_dict(), classes=("a", "b"))
    assert load_for_fine_tuning(model, checkpoint, ("a", "b"), task_named(task)) == []
    images = batch_of(task, [1]).images
    grid = model.grid(images)
    torch.testing.assert_close(model.outputs(model(images), grid)[0], boxes.decode(boxes(images), grid))
    assert not [line for line in logs if "Not loaded" in line]


@each_task
def test_the_step_never_reads_a_value_on_the_host(task):
    objective, batch, mode = Objective(network(task), YOLOXLoss()), batch_of(task, [3, 0]), FakeTensorMode()
    tensors = dict(objective.named_parameters()) | dict(objective.named_buffers())
    state, fields = (
        {name: mode.from_tensor(x) for name, x in each.items()} for each in (tensors, batch._tensors())
    )
    with mode:
        terms = torch.func.functional_call(objective, state, Batch(**fields, final_phase=True))
        sum(terms.values()).backward()
    assert all(state[name].grad is not None for name, _ in objective.named_parameters())


@each_task
@pytest.mark.parametrize("counts", [[0, 0], [4, 0]])
@pytest.mark.parametrize("is_diverged", [False, True])
def test_gradients_are_finite_with_padding_and_under_autocast(task, counts, is_diverged):
    model = network(task)
    model.head.initialize_boxes(1e9 if is_diverged else 16)
    with torch.autocast("cpu", torch.bfloat16):
        terms = Objective(model, YOLOXLoss())(batch_of(task, counts))
    sum(terms.values()).backward()
    assert {term.dtype for term in terms.values()} == {torch.float32}
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("task", ["keypoints", "masks"])
def test_an_object_with_only_a_box_teaches_only_that(task):
    batch = batch_of(task, [3, 2])
    batch.shapes.zero_()
    terms = Objective(network(task), YOLOXLoss())(batch)
    plain = Objective(network(), YOLOXLoss())(batch)
    assert {name: float(term.detach()) for name, term in terms.items() if term} == pytest.approx(
        {name: float(term.detach()) for name, term in plain.items()}
    )


def test_the_mask_loss_keeps_no_more_for_500_objects_than_for_100():
    def largest_kept(objects):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()), lambda _: None
        ):
            Objective(network("masks"), YOLOXLoss())(batch_of("masks", [objects], side=256))
        return max(sizes)

    assert largest_kept(500) == largest_kept(100)


def test_the_anchors_that_learn_a_mask_are_spread_over_all_and_weigh_as_much():
    counts, slots = torch.tensor([40, 3]), torch.arange(50).expand(2, 50)
    weights = (slots < counts[:, None]).float()
    few = _spread(Positives(slots, slots, torch.zeros(2, 50, 4), weights, counts), 8)
    assert few.anchors[0].tolist() == [*range(0, 40, 5)]
    np.testing.assert_allclose(few.weights.sum(1), counts)
