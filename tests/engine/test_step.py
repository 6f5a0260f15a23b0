"""The step is one graph of operators, whatever its inputs hold, and a run meets few shapes of them."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import avg_pool2d
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from detector.engine.step import StepInputs, TrainStep
from detector.engine.train import assemble
from detector.exp import Nano
from detector.exp.parse import parse_overrides
from detector.exp.resolve import resolve
from detector.exp.start import Start
from detector.losses.objective import pad_to_capacity
from detector.models import YOLOX, YOLOXHead
from detector.models.blocks import Focus
from detector.structures import Batch
from tests.engine.runs import TINY

CPU = torch.device("cpu")
ONE_SIZE = f"{TINY} batch_size=4 random_size=2,2 max_epoch=2 no_aug_epochs=2"


class Shallow(Nano):
    """Tracing takes milliseconds for each operator."""

    def get_model(self):
        backbone = Focus(8, act="silu")
        backbone.register_forward_hook(lambda module, images, features: [avg_pool2d(features, 4)])
        return YOLOX(backbone, YOLOXHead(self.num_classes, [8], width=8 / 256, strides=[8]))


def assembled(settings, kind=Nano):
    exp = kind().update(**parse_overrides(settings.split()))
    state, loader = assemble(resolve(exp, Start(), CPU), Start(), CPU)
    return state, loader.batches(state.schedule.plan, 0, state.model.pixels)


def test_one_traced_graph_trains_as_the_step_does_on_other_batches_rates_and_sources(shapes, renamed_shapes):
    settings = f"{ONE_SIZE} sources={shapes},{renamed_shapes} accumulate=2 max_grad_norm=1"
    (eager, batches), (traced, _) = assembled(settings, Shallow), assembled(settings, Shallow)
    batches = [replace(batch, source=n % 2) for n, batch in enumerate(islice(batches, 5))]
    batches[3] = replace(batches[3], images=batches[3].images * torch.nan)
    steps = [StepInputs.of([batch], 0.001 * n) for n, batch in enumerate(batches, 1)]
    flat = [(*each.batches[0], each.batches[0].counts, each.lr, each.source) for each in steps]
    eager_step, traced_step = TrainStep(eager), TrainStep(traced)

    def of_tensors(images, targets, counts, lr, source):
        traced_step(StepInputs([Batch(images, targets, counts)], lr, source))

    of_tensors(*flat[0])
    graph = make_fx(of_tensors)(*flat[1])  # It takes the step too, and refuses to read a value.
    traced.meter.read()
    with torch.no_grad():  # The backward pass is in the graph.
        for tensors in flat[2:]:
            graph(*tensors)
    for number, inputs in enumerate(steps):
        eager_step(inputs)
        if number == 1:
            eager.meter.read()

    def everything(state):
        updater = state.updater.state_dict()
        del updater["parameters"]
        return state.model.state_dict(), state.ema.model.state_dict(), updater, state.meter.state_dict()

    torch.testing.assert_close(everything(traced), everything(eager), rtol=0, atol=0)
    assert traced.updater.skipped == 1
    assert traced.meter.state_dict()["sums"][:, -1].tolist() == [2, 0]


class Operators(TorchDispatchMode):
    """Lists the operators that run, with their arguments. Of a tensor it keeps only the shape."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            self.calls.append((func, tree_map_only(torch.Tensor, torch.Tensor.size, (args, kwargs))))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "settings",
    [
        "task=rotated optimizer_type=adamw",
        "task=keypoints recipe=yolox precision=fp16",
        "task=masks precision=bf16 freeze=backbone.backbone",
    ],
)
def test_steps_with_photos_run_the_same_operators_and_none_involves_the_host(shapes, settings):
    state, batches = assembled(f"{ONE_SIZE} data_dir={shapes} {settings}")
    step, calls = TrainStep(state), []
    for lr, batch in zip((0.001, 0.002, 0.003), batches, strict=False):
        labelled = replace(batch, final_phase=True)
        photos = replace(labelled, certainty=torch.rand(batch.targets.shape[:2]))
        inputs, operators = StepInputs.of([labelled, photos], lr), Operators()
        with operators if calls else nullcontext():  # The first step makes the optimiser's state.
            step(inputs)
        calls.append(operators.calls)
    for one, other in zip(*calls[1:], strict=True):
        assert one == other
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # `index` has the tag for boolean masks. `lift_fresh` makes a tensor of Python's numbers.
    names = {func.name() for func, _ in calls[2] if waits & {*func.tags} or "lift_fresh" in func.name()}
    assert names <= {"aten::index.Tensor"}


def test_a_default_run_meets_few_shapes(shapes):
    state, batches = assembled(
        f"data_dir={shapes} input_size=96 batch_size=4 max_epoch=5 seed=0 num_threads=1"
    )
    loaded, padded = set(), set()
    for batch in islice(batches, state.schedule.total_steps):
        loaded.add(batch.targets.shape[1])
        [batch] = StepInputs.of([batch], 0).batches
        padded.add((batch.images.shape[-2:], batch.targets.shape[1]))
    sizes, capacities = map(set, zip(*padded, strict=True))
    assert sizes == {tuple(size) for size in state.schedule.plan.sizes.tolist()}
    assert len(capacities) <= 2 < len(loaded)


def test_up_to_4096_objects_have_nine_capacities_and_keep_their_rows():
    capacities = set()
    for boxes in (*range(0, 4096, 15), 4096):
        targets, masks = torch.ones(1, boxes, 5), torch.ones(1, boxes, 2, 2)
        batch = pad_to_capacity(Batch(torch.empty(0), targets, torch.tensor([boxes]), shapes=masks))
        for padded, rows in ((batch.targets, targets), (batch.shapes, masks)):
            assert torch.equal(padded[:, :boxes], rows)
            assert not padded[:, boxes:].any()
            capacities.add(padded.shape[1])
    assert len(capacities) == 9
