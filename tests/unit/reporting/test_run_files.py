from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stock_logs import evaluated, evaluated3, trained, trained3, write_log, write_scalars

from odet.diagnostics.findings import UsageError
from odet.reporting.run_files import read_history, read_run


def test_a_resumed_run_has_each_step_once_and_a_live_one_may_end_mid_line():
    first = write_log("a/1.log.json", "", trained(1, 10, 3), evaluated(1, 0.1), trained(2, 10, 9))
    second = write_log("a/2.log.json", "", trained(2, 10, 2), evaluated(2, 0.2))
    second.write_text(second.read_text() + '{"mode": "tra')
    history = read_history([first, second], None)
    assert history.training["loss"] == [(10, 3), (20, 2)]
    assert history.metrics == {"bbox_mAP": [(10, 0.1), (20, 0.2)]}


def test_an_iteration_based_evaluation_is_at_the_last_training_step():
    config = "runner = dict(type='IterBasedRunner', max_iters=50)"
    log = write_log("b/1.log.json", config, trained(3, 40, 1), evaluated(3, 0.5))
    assert read_history([log], None).metrics == {"bbox_mAP": [(40, 0.5)]}


BY_EPOCH = "train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=3)"


def test_the_starts_of_an_mmengine_run_are_joined_and_its_epochs_are_exact():
    """An epoch has 14 steps, of which the 10th is logged."""
    first = trained3(1, 10, 3), evaluated3(1, 0.1), trained3(2, 24, 9), evaluated3(2, 0.9)
    write_scalars("a/1", BY_EPOCH, *first)
    of_a_hook = {"gradient": 5, "step": 24}
    live = write_scalars("a/2", BY_EPOCH, trained3(2, 24, 2), of_a_hook, evaluated3(2, 0.2))
    live.write_bytes(b"\xef\xbb\xbf" + live.read_bytes().replace(b"\n", b"\r\n") + b'{"lr": 0.')
    write_scalars("a/3", BY_EPOCH, evaluated3(0, 0.7))  # `Runner.val` alone.
    history = read_run(Path("a"), "a").history
    assert history.training == {"lr": [(10, 0.01), (24, 0.01)], "loss": [(10, 3), (24, 2)]}
    assert history.metrics == {"bbox_mAP": [(14, 0.1), (28, 0.2)]}
    for part in ("a/1", "a/1/vis_data", "a/1/vis_data/scalars.json"):
        assert read_run(Path(part), "a").history.metrics == {"bbox_mAP": [(14, 0.1), (28, 0.9)]}


def test_a_start_that_only_evaluates_keeps_the_loss_before_it():
    write_scalars("a/1", BY_EPOCH, trained3(1, 10, 3), trained3(2, 20, 2))
    write_scalars("a/2", BY_EPOCH, evaluated3(2, 0.2))
    history = read_run(Path("a"), "a").history
    assert history.training["loss"] == [(10, 3), (20, 2)]
    assert history.metrics == {"bbox_mAP": [(20, 0.2)]}


def test_a_second_training_in_one_log_replaces_the_first():
    log = write_scalars("a/1", BY_EPOCH, trained3(1, 5, 9), evaluated3(1, 0.9), trained3(1, 5, 3))
    history = read_history([log], None)
    assert (history.training["loss"], history.values_of("bbox_mAP")) == ([(5, 3)], [])


@given(*[st.integers(1, 40)] * 6, st.booleans())
def test_mmengine_evaluations_are_at_the_steps_where_its_loop_has_them(
    length, logged, begin, interval, change, later_interval, by_epoch
):
    config = (
        f"train_cfg = dict(max_iters={length}, val_begin={begin}, val_interval={interval}, "
        f"dynamic_intervals=[({change}, {later_interval})])\n"
        f"default_hooks = dict(logger=dict(interval={logged}, log_metric_by_epoch={by_epoch}))"
    )
    records, due = [], []
    for step in range(1, length + 1):
        records += [trained3(1, step, 1)] * (step % logged == 0)
        every = later_interval if step + 1 >= change else interval
        if step >= begin and (step % every == 0 or step == length):
            records.append(evaluated3(0 if by_epoch else step, 0.5))
            due.append((step, 0.5))
    history = read_history([write_scalars("a/1", config, *records)], None)
    assert history.values_of("bbox_mAP") == due


@pytest.mark.parametrize(("step", "moment"), [(1, "epoch 1"), (0, "step 40")])
def test_scalars_without_their_config_still_tell_epochs_from_steps(step, moment):
    run = read_run(write_scalars("a/1", "", trained3(1, 40, 1), evaluated3(step, 0.5)), "a")
    assert (run.best.step, run.history.moment(run.best.step)) == (40, moment)


@pytest.mark.parametrize(
    ("logged", "shown"),
    [
        (["coco/cat_precision", "coco/bbox_mAP"], ["bbox_mAP", "cat_precision"]),
        (["a/mAP", "b/mAP", "b/AP50"], ["a/mAP", "b/mAP", "AP50"]),
    ],
)
@pytest.mark.parametrize("mode", ["", "val/"])
def test_a_metric_keeps_its_prefix_only_to_tell_evaluators_apart(logged, shown, mode):
    record = {mode + name: 0.5 for name in (*logged, "data_time")} | {"step": 1}
    assert read_run(write_scalars("a/1", BY_EPOCH, record), "a").metrics == shown


def test_a_text_log_is_refused_with_the_name_of_the_right_file():
    Path("1.log").write_text("2026/01/01 00:00:00 - mmengine - INFO - Config:\n")
    with pytest.raises(UsageError) as caught:
        read_run(Path("1.log"), "a")
    assert "vis_data/scalars.json" in caught.value.finding.remedy
