import json
from collections import Counter, defaultdict, deque

import numpy as np
import pytest

import dpt
from dpt.metric import Accuracy, Auc, Metric, Precision, Recall
from tests.metric.cases import CASES, CHANCES, CLASSES, OUTCOMES, RECORDED, SCORES, history


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel], ids=["eager", "step"])
def test_values_are_paddles_at_any_worker_count(monkeypatch, name, decorate):
    monkeypatch.setenv("CPU_NUM", "3")
    ours, theirs = history(dpt, name, decorate), json.loads(RECORDED.read_text())[name]
    assert ours[0] == theirs[0]
    for value, recorded in zip(ours[1:], theirs[1:], strict=True):
        assert value == pytest.approx(recorded, abs=1e-15)


def test_auc_is_the_share_of_pairs_in_order():
    (metric := Auc(num_thresholds=10**5)).update(CHANCES, OUTCOMES[:, 0] == 1)
    margins = CHANCES[OUTCOMES == 1][:, None] - CHANCES[OUTCOMES == 0]
    assert metric.accumulate() == pytest.approx(np.mean(np.sign(margins) + 1) / 2)


def test_each_token_may_have_a_bare_label():
    metric = Accuracy()
    right = SCORES.argmax(2) == CLASSES[..., 0]
    assert metric.update(metric.compute(SCORES, CLASSES[..., 0])) == right.mean()


class Mixed(Metric):
    def __init__(self):
        self.auc, self.seen, self.scale = Auc(), Counter(), np.sqrt

    def update(self, preds, labels):
        self.auc.update(preds, labels)
        self.seen.update(labels.ravel().tolist())

    def accumulate(self):
        return [self.auc.accumulate(), self.seen[1]]

    reset = name = None


def test_totals_go_through_a_file(tmp_path):
    whole, first, second = Mixed(), Mixed(), Mixed()
    whole.update(CHANCES, OUTCOMES)
    first.update(CHANCES[:9], OUTCOMES[:9])
    dpt.save(first.state_dict(), tmp_path / "state")
    second.set_state_dict(dpt.load(tmp_path / "state"))
    second.update(CHANCES[9:], OUTCOMES[9:])
    assert second.accumulate() == whole.accumulate()


@pytest.mark.parametrize("kind", [Precision, Recall, Auc])
@pytest.mark.parametrize(
    ("preds", "labels", "message"),
    [
        ([0.9, 2.5], [1, 1], "got 2.5. Apply a sigmoid"),
        ([0.9, np.nan], [1, 1], "got nan"),
        ([0.9, 0.1], [1, -1], "labels of 0 or 1, but got -1"),
        ([[0.9, 0.1, 0.0]] * 2, [1, 0], r"not shape \[2, 3\]"),
    ],
)
def test_bad_input_changes_no_total(kind, preds, labels, message):
    metric = kind()
    with pytest.raises(ValueError, match=message):
        metric.update(preds, labels)
    np.testing.assert_equal(metric.state_dict(), kind().state_dict())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Accuracy(5), "topk must list"),
        (lambda: Accuracy().compute(CHANCES, OUTCOMES), "two or more classes"),
        (lambda: Accuracy().compute(SCORES, CLASSES[:, 0]), "the classes last"),
        (lambda: Accuracy().update(SCORES, CLASSES), "result of compute"),
        (lambda: Auc("PR"), "only the curve 'ROC'"),
        (lambda: dpt.data_parallel(Auc().update)(CHANCES, OUTCOMES), "test_metrics.py"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()


def test_totals_in_sets_and_in_other_metrics_are_saved(tmp_path):
    class Coverage(dpt.metric.Recall):
        def reset(self):
            self.seen, self.latest = defaultdict(set), deque(maxlen=2)
            self.pairs, self.by_class = defaultdict(Counter), [dpt.metric.Recall()]

        def update(self, user, item):
            self.seen[user].add(item)
            self.latest.append(item)
            self.pairs[user][item] += 1
            self.by_class[0].update([item / 10], [1])

    first, second = Coverage(), Coverage()
    for item in (9, 2):
        first.update("a", item)
    dpt.save(first.state_dict(), tmp_path / "state")
    second.set_state_dict(dpt.load(tmp_path / "state"))
    second.update("a", 3)
    assert (second.seen, second.pairs) == ({"a": {9, 2, 3}}, {"a": {9: 1, 2: 1, 3: 1}})
    assert list(second.latest) == [2, 3] and second.by_class[0].accumulate() == 1 / 3
