"""Layers on images. paddle_images.json holds `outcome` with PaddlePaddle 2.6.2."""

import numpy as np

LINES, IMAGES = (3, 4, 7), (3, 4, 5, 7)
LINES_LAST, IMAGES_LAST = (3, 7, 4), (3, 5, 7, 4)


def layer(shape, name, *arguments, **keywords):
    return shape, lambda nn: getattr(nn, name)(*arguments, **keywords)


def padded(shape, *arguments, **keywords):
    return shape, lambda nn: lambda x: nn.functional.pad(x, *arguments, **keywords)


CASES = {
    "conv": layer(IMAGES, "Conv2D", 4, 3, 3),
    "conv_all": layer(IMAGES, "Conv2D", 4, 6, [2, 3], [2, 1], [1, 2], [1, 2], 2),
    "conv_same": layer(IMAGES, "Conv2D", 4, 2, [2, 4], 2, "same", bias_attr=False),
    "conv_sides": layer(IMAGES, "Conv2D", 4, 4, 3, padding=[0, 1, 2, 3], groups=4),
    "conv_last": layer(
        IMAGES_LAST, "Conv2D", 4, 2, 2, 1, [[0, 0], [1, 0], [0, 2], [0, 0]], data_format="NHWC"
    ),
    "conv_reflect": layer(IMAGES, "Conv2D", 4, 2, 3, padding=2, padding_mode="reflect"),
    "conv1d": layer(LINES, "Conv1D", 4, 6, 3, 2, [2, 1], 2, 2),
    "conv1d_last": layer(LINES_LAST, "Conv1D", 4, 2, 2, padding="SAME", data_format="NLC"),
    "conv1d_circular": layer(LINES, "Conv1D", 4, 2, 3, padding=1, padding_mode="circular"),
    "max": layer(IMAGES, "MaxPool2D", 2),
    "max_overlapping": layer(IMAGES, "MaxPool2D", 3, [1, 2], 1, return_mask=True),
    "max_ceil": layer(IMAGES_LAST, "MaxPool2D", 2, ceil_mode=True, data_format="NHWC"),
    "max1d": layer(LINES, "MaxPool1D", 3, 2, 1, return_mask=True),
    "avg": layer(IMAGES, "AvgPool2D", 2, divisor_override=3),
    "avg_exclusive": layer(IMAGES, "AvgPool2D", 3, 2, 1),
    "avg_inclusive": layer(IMAGES, "AvgPool2D", 4, 2, 1, ceil_mode=True, exclusive=False),
    "avg_sides": layer(IMAGES, "AvgPool2D", 3, 1, [2, 0, 1, 2], exclusive=False),
    "avg1d": layer(LINES, "AvgPool1D", 2, padding="SAME"),
    "adaptive_avg": layer(IMAGES, "AdaptiveAvgPool2D", [3, 5]),
    "adaptive_avg_one": layer(IMAGES, "AdaptiveAvgPool2D", 1),
    "adaptive_avg_kept": layer(IMAGES_LAST, "AdaptiveAvgPool2D", [None, 9], "NHWC"),
    "adaptive_avg1d": layer(LINES, "AdaptiveAvgPool1D", 4),
    "adaptive_max": layer(IMAGES, "AdaptiveMaxPool2D", [3, 4], return_mask=True),
    "adaptive_max1d": layer(LINES, "AdaptiveMaxPool1D", 1),
    "batch_norm": layer(IMAGES, "BatchNorm2D", 4),
    "batch_norm_last": layer(IMAGES_LAST, "BatchNorm2D", 4, data_format="NHWC"),
    "group_norm": layer(IMAGES, "GroupNorm", 2, 4),
    "group_norm_lines": layer(LINES, "GroupNorm", 1, 4, 0.25),
    "pad": padded(IMAGES, [1, 2, 0, 3], value=1.5),
    "pad_every_axis": padded(LINES, [0, 0, 1, 0, 0, 2]),
    "pad_crop": padded(IMAGES, [-1, 2, 1, -2]),
    "pad_reflect": padded(IMAGES_LAST, [6, 1, 2, 0], "reflect", data_format="NHWC"),
    "pad_replicate": padded(LINES, [2, 3], "replicate", data_format="NCL"),
    "pad_circular": padded(IMAGES, [9, 1, 2, 5], "circular"),
}


def waves(shape, phase=0):
    return np.sin((np.arange(np.prod(shape)) + phase) ** 2.0 + 1).reshape(shape)


def build(fw, case):
    """The layer and its trainable parameters. Needs float64 as the default type."""
    model = CASES[case][1](fw.nn)
    weights = [p for p in getattr(model, "parameters", list)() if not p.stop_gradient]
    for phase, weight in enumerate(weights, 1):
        weight.set_value(waves(weight.shape, phase))
    return model, weights


def outcome(fw, case, decorate=lambda step: step):
    """The shape, and two weighted sums, of each result and each gradient."""
    model, weights = build(fw, case)

    @decorate
    def step(x):
        x.stop_gradient = False
        results = model(x)
        y, *masks = results if isinstance(results, (list, tuple)) else [results]
        loss = (y * fw.to_tensor(waves(y.shape, 5))).sum()
        return [y, *masks, *fw.grad(loss, [x, *weights])]

    arrays = [x.numpy() for x in step(fw.to_tensor(waves(CASES[case][0])))]
    return [[*x.shape, *(float((x * waves(x.shape, i)).sum()) for i in (7, 8))] for x in arrays]
