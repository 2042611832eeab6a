import numpy as np
import pytest

import dpt
from dpt.metric import accuracy

# The labels come first, second, first of a tie, second of a tie, and last.
SCORES = np.float32([[0, 1, 5], [3, 2, 1], [4, 4, 0], [4, 4, 0], [1, 0, 2]])
LABELS = np.array([2, 1, 0, 1, 1])


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_accuracy_is_that_of_the_whole_batch(monkeypatch, decorate):
    monkeypatch.setenv("CPU_NUM", "3")
    step = decorate(lambda x, y: [accuracy(x, y), accuracy(x, y[:, None], k=2)])
    np.testing.assert_array_equal(step(SCORES, LABELS), np.float32([0.4, 0.8]), strict=True)


@pytest.mark.parametrize("labels", [LABELS[:1], LABELS * 1.0, np.eye(5, 3, dtype=int), 1])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises(ValueError, match="an integer label for each row"):
        accuracy(SCORES, labels)


def test_workers_do_not_change_the_last_digit(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    step, scores = dpt.data_parallel(accuracy), np.tile(np.float32([0, 1]), (10, 1))
    for right in range(11):
        assert step(scores, (np.arange(10) < right).astype(int)).item() == np.float32(right / 10)


def test_gradients_in_16_bits_do_not_round_the_count(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    strategy = dpt.static.BuildStrategy(gradient_dtype="bfloat16")
    step = dpt.data_parallel(accuracy, build_strategy=strategy)
    assert step(np.tile(np.float32([0, 1]), (1001, 1)), np.ones(1001, int)).item() == 1


def test_one_score_for_yes_or_no_is_refused():
    with pytest.raises(ValueError, match="has one column"):
        accuracy([[0.9], [0.1]], [1, 0])


@pytest.mark.parametrize("label", [-100, 3])
def test_a_label_that_names_no_class_is_a_miss_or_is_refused(label):
    assert accuracy(np.eye(2, 3), [0, label]).item() == 0.5
    with pytest.raises(ValueError, match=f"Label {label} names none.*test_accuracy.py"):
        dpt.metric.Accuracy((1, 2)).compute(SCORES, np.array([2, 1, 0, 1, label]))


def test_narrow_labels_may_have_more_classes_than_they_could_name():
    assert accuracy(np.eye(2, 300), np.uint8([0, 2])).item() == 0.5
