import numpy as np
import pytest

import dpt
from dpt import static


def test_batch_groups_a_reader_afresh_at_each_call():
    reader = dpt.batch(lambda: iter(range(5)), 2)
    assert list(reader()) == list(reader()) == [[0, 1], [2, 3], [4]]
    assert list(dpt.batch(range(5), 2, drop_last=True)()) == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="at least 1"):
        dpt.batch(range(5), 0)


@pytest.fixture
def feeder():
    dpt.enable_static()
    image, _ = static.data("image", [-1, 784]), static.data("label", [-1, 1], "int32")
    return dpt.io.DataFeeder([image, "label"])


def test_samples_take_the_shape_and_type_of_their_input(feeder):
    samples = next(dpt.batch(dpt.dataset.mnist.test(), 3)())
    feed = feeder.feed(samples)
    assert feed["image"].tolist() == [image.ravel().tolist() for image, _ in samples]
    assert (feed["label"].tolist(), feed["label"].dtype) == ([[0], [1], [2]], "int32")


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((np.zeros(784),), r"1 fields, but the inputs are \['image', 'label'\]"),
        ((1, np.zeros(784)), "'image' has rows of shape .* order of feed_list"),
        ((np.zeros(784), 1.5), "'label' was declared int32"),
        ((np.zeros(784), 2**32), "'label' .* cannot hold"),
    ],
)
def test_bad_samples(feeder, sample, message):
    with pytest.raises((ValueError, TypeError), match=message):
        static.Executor().run(feed=feeder.feed([sample]))


def test_a_ragged_input_is_fed_a_list_of_arrays():
    dpt.enable_static()
    words = static.data("words", [-1, 1], "int32", lod_level=1)
    feeder, total = dpt.io.DataFeeder(["words"]), static.nn.sequence_pool(words * 1.0, "sum")
    feed = feeder.feed([([1, 2],), ([],), (np.array([[7]]),)])
    assert [(x.shape, x.dtype) for x in feed["words"]] == [((n, 1), "int32") for n in (2, 0, 1)]
    assert static.Executor().run(feed=feed, fetch_list=[total])[0].tolist() == [[3], [0], [7]]
    for field in (1, np.ones((3, 2))):
        with pytest.raises(ValueError, match="'words' takes a sequence of tokens"):
            feeder.feed([(field,)])
    with pytest.raises(TypeError, match="'words' was declared int32"):
        static.Executor().run(feed=feeder.feed([([1],), ([1.5],)]), fetch_list=[total])
