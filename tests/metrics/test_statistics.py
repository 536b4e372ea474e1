import math

import pytest
from scipy import stats

from cbct2ct.metrics.results import Summary, paired_test, summarise


def test_a_summary_counts_the_cases_that_have_the_score():
    assert summarise([1, 2, 3, math.nan]) == Summary(mean=2, sd=1, count=3)
    assert summarise([math.inf, 30]).mean == math.inf
    assert math.isnan(summarise([]).mean)


def test_scans_of_one_patient_count_once():
    test = paired_test([-1, -2, -3, -4, -5, -7, -8], "aaabcde")
    expected = stats.ttest_1samp([-2, -4, -5, -7, -8], 0)
    assert (test.patients, test.difference) == (5, pytest.approx(-5.2))
    assert (test.low, test.high, test.t_test_p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert test.wilcoxon_p == 2 / 2**5


def test_one_patient_gives_no_p_value_and_equal_runs_give_one():
    assert math.isnan(paired_test([1, 2, 3], "aaa").wilcoxon_p)
    assert paired_test([0, 0, 0], "abc").wilcoxon_p == 1
    assert math.isnan(paired_test([2, 2, 2], "abc").t_test_p)
