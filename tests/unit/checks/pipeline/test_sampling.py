"""Drawing samples finds crashes, even in rare branches, within a budget that counts work."""

import itertools
import time

import pytest
from pipeline_helpers import RESIZE, alters, check, prepare, record, training, validation

from odet.checks.pipeline.sampling import record_pipelines

COUNT_CALLS = "self.calls = getattr(self, 'calls', 0) + 1"
CRASHES = {
    "rare branch": ("np.random.rand() < 0.0005 and s['x']", "In Alters, at data.train.pipeline.4"),
    "rare branch of Python's generator": (
        "random.random(); random.random() > 0.999 and s['x']",
        "In Alters",
    ),
    "rare branch that breaks a later transform": (
        "if torch.rand(1) < 0.001: s['img'] = s['img'][..., 0]",
        "It was last changed by Alters, at data.train.pipeline.4",
    ),
    "removed key": ("del s['gt_labels']", "'gt_labels' was removed by Alters"),
}


@pytest.fixture
def slow_clock(monkeypatch):
    """Call it to make the clock advance by some seconds each time that it is read."""

    def slow_down(seconds):
        readings = itertools.count(step=seconds)
        monkeypatch.setattr(time, "monotonic", lambda: next(readings))

    return slow_down


def work_of(checked):
    """The draws of each split, and the calls of the training pipeline's fifth transform."""
    trials = checked.context.pipelines
    calls = getattr(trials.train.transforms[4].transform, "calls", None)
    return trials.train.draws, trials.val and trials.val.draws, calls


def scaled(pipeline, **settings):
    return [RESIZE | settings if step == RESIZE else step for step in pipeline]


@pytest.mark.parametrize(("code", "words"), CRASHES.values(), ids=CRASHES)
def test_a_crash_comes_with_its_cause(code, words):
    assert words in record(training(alters(code))).crashes[0]


@pytest.mark.parametrize("condition", ["np.random.rand() < 1 / 5000", "torch.rand(1) > 0.9998"])
def test_steering_takes_a_branch_of_one_in_5000(condition):
    assert record(training(alters(f"{condition} and s['x']")), pipeline_draws=30).crashes


def test_a_pipeline_that_rejects_every_sample_is_drawn_from_once():
    checked = record(training(alters("", returns=False)))
    assert ["rejected 300 samples" in crash for crash in checked.crashes] == [True]


def test_the_pipeline_is_left_as_it_was_and_its_largest_scale_is_drawn():
    checked = prepare(scaled(training(), img_scale=[(96, 96), (385, 385)]))
    steps = checked.context.datasets.train.pipeline.transforms
    before = list(steps)
    assert (3, 320, 416) in record_pipelines(checked.context.config, checked.context).shapes
    assert (steps, steps[2].img_scale) == (before, [(96, 96), (385, 385)])


@pytest.mark.parametrize(
    ("kept", "chances"), [(3, (False, False)), (2, (False, True)), (0, (True, True))]
)
def test_whether_samples_without_boxes_can_come(kept, chances):
    code = f"for key in ('gt_bboxes', 'gt_labels'): s[key] = s[key][:{kept}]"
    trials = record(training(alters(code))).context.pipelines
    assert (trials.gives_empty_samples, trials.may_give_empty_samples) == chances


def test_a_slow_clock_changes_neither_the_work_nor_the_findings(slow_clock):
    pipelines = (
        training(alters(f"{COUNT_CALLS}; s['gt_labels'] = s['gt_labels'] + 1")),
        validation(),
    )
    fast = check(*pipelines, pipeline_draws=20)
    slow_clock(0.5)
    slow = check(*pipelines, pipeline_draws=20)
    assert (work_of(slow), slow.untested) == (work_of(fast), fast.untested)
    assert slow.findings == fast.findings != {}


def test_large_images_get_fewer_draws_and_a_stock_pipeline_a_fifth():
    small = work_of(record(training(alters(COUNT_CALLS)), pipeline_draws=20))
    large = record(scaled(training(alters(COUNT_CALLS)), img_scale=(1333, 800)), pipeline_draws=20)
    # Two images are hard, and one draw passes on what the transform returned when called alone.
    assert small == (2 + 20 + 1, None, 2 + 20 + 67)
    assert work_of(large) == (5 + 1, None, 5 + 32)
    assert work_of(record(training(), pipeline_draws=20))[0] == 2 + 4


def test_the_time_limit_cuts_each_part_short_and_says_so(slow_clock):
    slow_clock(1)
    checked = check(training(alters("")), time_limit=5)
    suffix = ": the time limit of 5 s was reached (debug_config.time_limit)"
    assert {line.removesuffix(suffix) for line in checked.untested if line.endswith(suffix)} >= {
        "the rest of the search for hard training images",
        "more training samples",
        "more calls of Alters",
        "whether Alters overflows 8 bits",
    }
    assert (checked.is_clean, work_of(checked)[0]) == (True, 5 + 1)


def test_pipeline_seconds_is_a_budget_of_time(slow_clock):
    slow_clock(0.1)
    short, long = (record(training(), pipeline_seconds=n, pipeline_draws=30) for n in (5, 500))
    assert 2 < work_of(short)[0] < 10 < work_of(long)[0] == 2 + 30
    assert "time limit" not in str(short.untested + long.untested)


def test_annotations_that_cannot_be_read_are_listed_as_not_tested():
    checked = prepare(training(), validation())
    checked.context.datasets.val.get_ann_info = lambda index: {}
    record_pipelines(checked.context.config, checked.context)
    assert checked.untested[-1].endswith("their annotations gave KeyError: 'bboxes'")
