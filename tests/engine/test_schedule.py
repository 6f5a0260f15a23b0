import itertools
from types import SimpleNamespace

import pytest

from detector.engine import schedule as scheduling
from detector.engine.schedule import Schedule
from detector.exp import Nano
from detector.exp.recipes import DataStats
from detector.exp.resolve import apply_recipe


def test_a_time_budget_shrinks_every_phase_and_never_brings_mosaic_back():
    exp = Nano().update(
        recipe="yolox", max_epoch=100, warmup_epochs=10, no_aug_epochs=20, time_budget=10, seed=0
    )
    apply_recipe(exp, DataStats(640))
    schedule = Schedule(exp, steps_per_epoch=10)
    schedule.step, schedule.seconds = 20, 60
    assert schedule.fit_into_budget(seconds_per_step=3, seconds_to_finish=0, least_epochs=2)
    assert schedule.epochs == 20
    assert schedule.plan.mosaic_steps == 160
    assert schedule.lr() == exp.lr
    schedule.step, schedule.seconds = 170, 200
    assert not schedule.fit_into_budget(1, 0, 17)
    assert schedule.fit_into_budget(100, 0, 17)
    assert schedule.finished is True
    assert schedule.in_final_phase is True


@pytest.mark.parametrize("epochs", [1.5, 2.5, 5.5, 7.5, 40.5])
@pytest.mark.parametrize("steps_per_epoch", [30, 90])
def test_any_time_budget_sees_the_rate_fall_and_the_final_phase(monkeypatch, epochs, steps_per_epoch):
    exp = Nano().update(time_budget=epochs * steps_per_epoch / 60, seed=0)
    apply_recipe(exp, DataStats(8 * steps_per_epoch))
    schedule, final_steps = Schedule(exp, steps_per_epoch), 0
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: schedule.step))
    clock = scheduling.TimeBudget(schedule, validation_batches=0)
    while not schedule.finished:
        final_steps += schedule.in_final_phase
        schedule.step += 1
        rate = schedule.lr()
        clock.after_step(size=64)
    assert schedule.epochs == int(epochs)
    assert (final_steps > 0) == (epochs >= 2)
    assert rate < exp.lr / 100


@pytest.mark.parametrize("interval", [1, 10])
def test_the_time_budget_does_not_take_tuning_a_size_for_the_pace(monkeypatch, interval):
    exp = Nano().update(time_budget=50, random_size=(10, 19), multiscale_interval=interval, seed=0)
    apply_recipe(exp, DataStats(800))
    schedule, now, tuned, plans = Schedule(exp, 100), 0, set(), []
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: now))
    clock = scheduling.TimeBudget(schedule, validation_batches=0)
    while not schedule.finished:
        size = schedule.plan.size_at(schedule.step)
        now += 1 if size in tuned else 50
        tuned.add(size)
        schedule.step += 1
        if clock.after_step(size):
            plans.append(schedule.epochs)
    # 3,000 seconds, less 490 for tuning ten sizes.
    assert min(plans) == schedule.epochs == 25


def test_a_longer_run_starts_its_patience_anew():
    exp = Nano().update(max_epoch=100, patience=5, seed=0)
    apply_recipe(exp, DataStats(80))
    before, extended = Schedule(exp, 10), Schedule(exp, 10)
    before.step, before.best_step, before.best_ap = 300, 210, 0.5
    extended.load_state_dict(before.state_dict(), same_length=False, same_sizes=False)
    assert before.out_of_patience()
    assert not extended.out_of_patience()


@pytest.mark.parametrize("slowdown", [1.1, 2, 50])
@pytest.mark.parametrize("slow_from_epoch", range(1, 13))
def test_a_run_that_slows_down_still_ends_with_its_decay_and_final_phase(
    monkeypatch, slowdown, slow_from_epoch
):
    steps_per_epoch, budget = 6, 72.3
    exp = Nano().update(time_budget=budget / 60, seed=0)
    apply_recipe(exp, DataStats(8 * steps_per_epoch))
    schedule, now = Schedule(exp, steps_per_epoch), 0
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: now))
    clock = scheduling.TimeBudget(schedule, validation_batches=0)
    while not schedule.finished:
        was_final = schedule.in_final_phase
        schedule.step += 1
        now += slowdown if schedule.epoch >= slow_from_epoch else 1
        rate = schedule.lr()
        clock.after_step(size=64)
    assert rate < exp.lr / 100
    assert was_final
    # One epoch in which to notice that the time is up, and one in which to close.
    assert now <= budget + 2 * steps_per_epoch * slowdown


def test_a_run_under_a_time_budget_ends_its_whole_schedule_early(run, cli, monkeypatch):
    # The schedule reads its clock once a step, so each step takes a second and half a minute holds 30.
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    result = cli(*run.words("max_epoch=5000 no_aug_epochs=2600 time_budget=0.5"))
    assert result.returncode == 0, result.stderr
    last_loss, last_ap = run.rows("loss")[-1], run.rows("ap")[-1]
    epochs = run.checkpoint()["training"]["timeline"]["epochs"]
    assert epochs == 4  # A fifth would leave no time for the last evaluation.
    assert last_ap["step"] == last_loss["step"] == 6 * epochs
    assert last_loss["l1_loss"] > 0
    assert last_loss["lr"] <= 0.051 * run.settings()["lr"]
    extended = cli(*run.words("--resume max_epoch=6000"))
    assert extended.returncode == 2
    assert "limited by its time_budget" in extended.stderr
