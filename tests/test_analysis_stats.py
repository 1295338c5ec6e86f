"""The tests against scipy's, and the verdicts against simulated races whose truth is known."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from simulated import SLOPE, curve, noisy_group

from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.groups import Group
from gpt_speedrun.harness.analysis.runs import Run
from gpt_speedrun.harness.analysis.stats import difference, estimate, p_under_target

samples = st.lists(st.integers(-1000, 1000).map(lambda n: n / 100), min_size=2, max_size=8, unique=True)
RACES = 600
SLACK = 2.5 * math.sqrt(0.05 * 0.95 / RACES)  # the simulation's own noise


@given(samples, samples)
def test_t_tests_agree_with_scipy(a, b):
    assert p_under_target(a, 1.5) == pytest.approx(stats.ttest_1samp(a, 1.5, alternative="less").pvalue)
    assert estimate(a).interval(0.1) == pytest.approx(tuple(stats.ttest_1samp(a, 0).confidence_interval(0.9)))
    welch = difference(dict(enumerate(a)), dict(enumerate(b, 100)))
    assert welch.p_below(0) == pytest.approx(stats.ttest_ind(a, b, equal_var=False, alternative="less").pvalue)


def test_shared_seeds_are_paired_and_one_seed_tests_nothing():
    paired = difference({0: 1.0, 1: 5.0, 2: 9.0}, {2: 9.3, 1: 5.1, 0: 1.2})
    assert paired.p_below(0) == pytest.approx(stats.ttest_rel([1, 5, 9], [1.2, 5.1, 9.3], alternative="less").pvalue)
    assert p_under_target([3.0], 4.0) is None
    assert difference({0: 1.0}, {1: 5.0, 2: 5.1}).interval(0.05) is None


@pytest.mark.parametrize(
    ("configs", "seeds", "target", "every", "shared"),
    [
        (2, 3, 3.1, 10, True),
        (2, 2, 3.09, 10, True),  # the curves cross right at a validation
        (2, 5, 3.1, 10, False),
        (4, 3, 3.1, 10, True),
        (2, 5, 3.01, 10, True),  # one run in six misses
        (2, 5, 3.0, 10, True),  # half of them miss
        (2, 5, 3.02, 0, True),  # validated only at the end
    ],
)
def test_identical_configs_name_a_winner_no_more_often_than_the_level(configs, seeds, target, every, shared):
    rng, winners = random.Random(0), 0
    for _ in range(RACES):
        starts = [0 if shared else 100 * i for i in range(configs)]
        groups = [noisy_group(str(i), rng, range(s, s + seeds), every=every) for i, s in enumerate(starts)]
        winners += compare(groups, target)["winner"] is not None
    assert winners / RACES <= 0.05 + SLACK


@pytest.mark.parametrize(("seeds", "target", "most"), [(3, 3.1, 0.98), (5, 3.01, 1)])
def test_intervals_cover_the_truth_as_often_as_they_claim(seeds, target, most):
    rng, covered = random.Random(1), [0, 0, 0, 0]
    steps = 100 * math.exp((3 - target) / SLOPE)
    for _ in range(RACES):
        groups = [noisy_group("a", rng, range(seeds)), noisy_group("b", rng, range(seeds), pace=0.12)]
        a, b = compare(groups, target)["groups"]
        ratio = b["ratio_to_first"]["low"] or 0, b["ratio_to_first"]["high"] or math.inf
        times = [a[key]["interval"] if a[key] else (0, 0) for key in ("steps_to_target", "seconds_to_target")]
        for i, (low, high) in enumerate([a["val_loss"]["interval"], *times, ratio]):
            covered[i] += low <= [3, steps, steps / 10, 1.2][i] <= high
    assert all(0.95 - SLACK <= count / RACES <= most for count in covered), covered


def test_a_real_difference_is_found():
    rng = random.Random(2)
    races = [[noisy_group("slow", rng, range(5), pace=0.12), noisy_group("fast", rng, range(5))] for _ in range(100)]
    winners = [compare(groups, 3.1)["winner"] for groups in races]
    assert winners.count("fast") >= 95 and "slow" not in winners


def test_the_level_is_shared_among_the_comparisons():
    rng = random.Random(3)
    a, b, c = (noisy_group(name, rng, range(4), pace=pace) for name, pace in (("a", 0.1), ("b", 0.12), ("c", 0.2)))
    two, three = (compare(groups, 3.1)["groups"][1]["ratio_to_first"] for groups in ([a, b], [a, b, c]))
    assert three["p"] == pytest.approx(2 * two["p"]) and three["low"] < two["low"]


def group(name, offsets, **options):
    curves = [curve(offset=offset, **options) for offset in offsets]
    return Group(name, [Run(name, points, seed=seed) for seed, points in enumerate(curves)])


def test_a_miss_is_never_dropped():
    (row,) = compare([group("lucky", [-0.2, -0.2, 0.1])], 3.05)["groups"]
    assert (row["count"], row["met"]) == (3, 2)
    assert row["steps_to_target"]["mean"] == 100  # and not the 54 of the two that met it


def test_a_short_run_that_misses_does_not_win():
    result = compare([group("short", [0, 0.01, 0.02], steps=20), group("long", [0, 0.01, 0.02])], 3.1)
    assert result["winner"] == "long" and "short missed the target" in result["verdict"]


def test_a_fast_config_that_only_just_meets_the_target_needs_more_seeds():
    result = compare([group("fast", [-0.02, 0, 0.015], pace=0.01), group("slow", [-0.2, -0.21, -0.22])], 3.0)
    assert result["winner"] is None and "not surely under the target" in result["verdict"]


def test_reruns_of_one_seed_are_not_evidence():
    rng = random.Random(4)
    result = compare([noisy_group("a", rng, [0, 0, 0]), noisy_group("b", rng, [0, 0, 0], pace=0.5)], 3.1)
    assert result["winner"] is None and "more seeds" in result["verdict"] and "one seed" in result["notes"][0]
