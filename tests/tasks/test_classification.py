import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from evalfleet_tasks.metrics.classification import NO_LABEL
from evalfleet_tasks.types.classify import ClassifyTask
from tests.support.score_matrices import NO_ANSWER, make_score_matrix

METRICS = ClassifyTask.default_metrics
PAIRS = st.lists(st.tuples(st.integers(0, 2), st.integers(NO_LABEL, 2)), min_size=1, max_size=40)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(PAIRS, st.sampled_from([None, 1]))
def test_values_equal_scikit_learn(pairs, positive):
    gold, predicted = zip(*pairs, strict=True)
    labels = sorted({*gold, *predicted} - {NO_LABEL}) if positive is None else [positive]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        gold, predicted, labels=labels, average="macro", zero_division=0
    )
    expected = [metrics.accuracy_score(gold, predicted), precision, recall, f1]
    expected.append(metrics.balanced_accuracy_score(gold, predicted))
    for metric, value in zip(METRICS, expected, strict=True):
        estimate = make_score_matrix(gold, predicted, positive=positive).estimate_metric(metric)
        low, high = estimate.compute_interval()
        assert estimate.value == pytest.approx(value)
        assert 0 <= low <= estimate.value <= high <= 1 and low < high


@pytest.mark.parametrize(
    ("correct_count", "item_count", "method"),
    [(0, 25, "exact"), (7, 25, "exact"), (25, 25, "exact"), (70, 100, "wilson")],
)
def test_accuracy_interval_equals_scipy(correct_count, item_count, method):
    estimate = make_score_matrix(
        [0] * item_count, [0] * correct_count + [1] * (item_count - correct_count)
    ).estimate_metric("accuracy")
    assert estimate.compute_interval() == pytest.approx(
        binomtest(correct_count, item_count).proportion_ci(method=method)
    )


@given(PAIRS, st.sampled_from(METRICS))
def test_identical_seeds_do_not_narrow_the_interval(pairs, metric):
    gold, predicted = zip(*pairs, strict=True)
    once, thrice = (
        make_score_matrix(gold, *[predicted] * n).estimate_metric(metric) for n in (1, 3)
    )
    assert thrice.compute_interval() == pytest.approx(once.compute_interval())


def test_unanswered_items_and_seeds_are_excluded():
    cell = make_score_matrix([0, 0, 1], [0, 1, NO_ANSWER], [NO_ANSWER] * 3)
    assert cell.estimate_metric("accuracy").value == 0.5
