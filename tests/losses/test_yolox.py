import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_convert, box_iou

from detector.losses import YOLOXLoss, simota
from detector.losses.yolox import ClassWeightedLoss
from detector.models import ARCHITECTURES, build_model
from detector.models.grid import Grid, decode

CPU = torch.device("cpu")


def random_case(seed, size=(96, 128), counts=(7, 0, 25), classes=4):
    torch.manual_seed(seed)
    grid = Grid.of(size, (8, 16, 32), CPU)
    raw = torch.randn(len(counts), len(grid.anchors), 5 + classes)
    raw[..., 2:4] = raw[..., 2:4] / 3 + 1
    targets = torch.zeros(len(counts), max(counts), 5)
    for image, count in enumerate(counts):
        corners = (torch.rand(count, 2, 2) * torch.tensor(size[::-1])).sort(dim=1).values.flatten(1)
        targets[image, :count, 0] = torch.randint(classes, (count,))
        targets[image, :count, 1:] = box_convert(corners, "xyxy", "cxcywh")
    return raw, targets, torch.tensor(counts), grid


def simota_by_the_book(raw, targets, grid):
    """One image, with dense tables and a loop, straight from the algorithm's description."""
    matched = torch.full((len(raw),), -1)
    if not len(targets):
        return matched
    stride = grid.anchors[:, 2:]
    distance = (targets[:, None, 1:3] - (grid.anchors[:, :2] + 0.5) * stride).abs()
    eligible = (distance < 1.5 * stride).all(-1)
    pool = eligible.any(0).nonzero()[:, 0]
    predicted = decode(raw, grid.anchors)[pool]
    ious = box_iou(*(box_convert(boxes, "cxcywh", "xyxy") for boxes in (targets[:, 1:], predicted)))
    p = (raw[pool, 5:].sigmoid() * raw[pool, 4:5].sigmoid()).sqrt()
    one_hot = torch.eye(p.shape[1])[targets[:, 0].long()][:, None]
    cost = -(one_hot * p.log() + (1 - one_hot) * (1 - p).log()).sum(-1)
    cost += 1e6 * ~eligible[:, pool] - 3 * (ious + 1e-8).log()
    taken = torch.zeros_like(cost)
    for box in range(len(targets)):
        taken[box, cost[box].argsort()[: max(1, int(ious[box].topk(10).values.sum()))]] = 1
    owner = torch.where(taken.sum(0) > 1, cost.argmin(0), taken.argmax(0))
    matched[pool] = owner.where(taken.any(0), -1)
    return matched


def test_assignment_and_loss_match_the_reference(real_data):
    golden = np.load(real_data / "golden/loss.npz")
    raw, targets = (torch.from_numpy(golden[key]).float() for key in ("raw", "labels"))
    counts = torch.from_numpy(golden["counts"])
    grid = Grid.of(golden["input_size"].tolist(), (8, 16, 32), CPU)
    assert np.array_equal(simota(raw, targets, counts, grid), golden["matched_box"])
    terms = YOLOXLoss()(raw, targets, counts, grid, use_l1=True)
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {name: float(golden[name]) for name in ("iou", "obj", "cls", "l1")}, rel=1e-5
    )
    assert sum(terms.values()).item() == pytest.approx(float(golden["total"]), rel=1e-5)


@pytest.mark.parametrize("seed", range(25))
def test_assignment_equals_the_dense_algorithm(seed):
    raw, targets, counts, grid = random_case(seed)
    if seed % 2:  # Centres on cell borders are where "strictly within" matters.
        targets[..., 1:3] = (targets[..., 1:3] / 8).round() * 8 + 8 * (targets[..., 1:3] < 4)
    for image, matched in enumerate(simota(raw, targets, counts, grid)):
        assert torch.equal(matched, simota_by_the_book(raw[image], targets[image, : counts[image]], grid))


def test_padding_changes_nothing():
    raw, targets, counts, grid = random_case(0)
    padded = torch.nn.functional.pad(targets, (0, 0, 0, 40))
    torch.testing.assert_close(*(YOLOXLoss()(raw, t, counts, grid, use_l1=True) for t in (targets, padded)))


@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_without_boxes_teaches_background_alone(rows):
    raw, _, _, grid = random_case(0)
    raw[..., 2:4] = 200  # Overflows in exp, and must not leak into the gradient through unused slots.
    terms = YOLOXLoss()(raw.requires_grad_(), torch.zeros(3, rows, 5), torch.zeros(3), grid, use_l1=True)
    sum(terms.values()).backward()
    assert [name for name, term in terms.items() if term != 0] == ["obj"]
    assert (raw.grad[..., 4] > 0).all()
    assert raw.grad.count_nonzero() == raw.grad[..., 4].numel()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_outputs_give_a_non_finite_loss_and_no_crash(bad):
    raw, targets, counts, grid = random_case(0)
    assert not sum(YOLOXLoss()(torch.full_like(raw, bad), targets, counts, grid).values()).isfinite()


def test_a_crowded_image_is_learned_whole_in_bounded_memory():
    class LargestTensor(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    grid = Grid.of((640, 640), (8, 16, 32), CPU)
    centres = torch.cartesian_prod(torch.arange(40), torch.arange(50)) * torch.tensor([16, 12.8]) + 6
    targets = torch.cat([torch.zeros(2000, 1), centres, torch.full((2000, 2), 10)], dim=1)[None]
    with LargestTensor() as largest:
        matched = simota(torch.zeros(1, 8400, 6), targets, torch.tensor([2000]), grid)
    assert matched.unique().tolist() == list(range(-1, 2000))
    assert largest.elements < 2000 * 8400 / 10


@pytest.mark.parametrize("pseudo_labels", [False, True])
def test_forward_loss_and_backward_never_read_a_value_on_the_host(pseudo_labels):
    with FakeTensorMode():
        model = build_model(ARCHITECTURES["nano"], 3)
        images, targets = torch.empty(2, 3, 64, 96), torch.empty(2, 9, 5)
        counts, certainty = torch.empty(2, dtype=torch.long), torch.empty(2, 9) if pseudo_labels else None
        terms = YOLOXLoss()(model(images), targets, counts, model.grid(images), True, certainty)
        loss = sum(terms.values())
        loss.backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        with pytest.raises(DataDependentOutputException):  # What any such read would have done.
            loss.item()


def test_the_loss_needs_no_kernel_that_mps_lacks():
    class LikeMps(TorchDispatchMode):
        reductions = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "scatter_reduce" in func.name():
                self.reductions += 1
                assert args[0].dtype == torch.float32
            result = func(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64
            return result

    raw, targets, counts, grid = random_case(0)
    with LikeMps() as mode:
        sum(YOLOXLoss()(raw.requires_grad_(), targets, counts, grid, use_l1=True).values()).backward()
    assert mode.reductions
    assert simota(raw, targets, counts, grid).dtype == torch.int64


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu_and_never_synchronises():
    raw, targets, counts, grid = random_case(0)
    on_gpu = [tensor.cuda() for tensor in (raw, targets, counts)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = YOLOXLoss()(*on_gpu, Grid.of((96, 128), (8, 16, 32), on_gpu[0].device), use_l1=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = YOLOXLoss()(raw, targets, counts, grid, use_l1=True)
    torch.testing.assert_close(terms, expected, check_device=False, rtol=1e-4, atol=1e-5)


def test_a_class_weight_scales_the_gradients_of_its_own_anchors_and_no_others():
    raw, targets, counts, grid = random_case(0)
    weights = torch.tensor([0.5, 1, 4, 2])
    plain, weighted = (
        torch.autograd.grad(sum(loss(raw.requires_grad_(), targets, counts, grid, True).values()), raw)[0]
        for loss in (YOLOXLoss(), ClassWeightedLoss(weights.tolist()))
    )
    matched = simota(raw, targets, counts, grid)
    factors = weights[targets[..., 0].long().gather(1, matched.clamp(min=0))].where(matched >= 0, 1)
    assert set(factors.unique().tolist()) == set(weights.tolist())
    torch.testing.assert_close(weighted, plain * factors[..., None])


@pytest.mark.parametrize("loss", [YOLOXLoss(), ClassWeightedLoss([0.5, 1, 4, 2])])
def test_pseudo_labels_are_taught_as_far_as_they_are_certain(loss):
    raw, targets, counts, grid = random_case(0)
    raw[..., 4] = 0  # An objectness of a half.

    def gradient(certainty):
        terms = loss(raw.requires_grad_(), targets, counts, grid, True, certainty)
        return torch.autograd.grad(sum(terms.values()), raw)[0]

    torch.testing.assert_close(gradient(torch.ones(3, 25)), gradient(None))
    certainty = torch.tensor([0, 0.3, 0.9]).repeat(3, 9)[:, :25]
    matched, found = simota(raw, targets, counts, grid), gradient(certainty)
    of_anchor = certainty.gather(1, matched.clamp(min=0)).where(matched >= 0, -1)
    assert found[of_anchor == 0].abs().max() == 0
    assert found[of_anchor == -1][:, 4].min() > 0
    assert found[of_anchor == 0.3][:, 4].min() > 0
    assert found[of_anchor == 0.9][:, 4].max() < 0
