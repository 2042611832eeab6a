"""Layers on images. Run with PaddlePaddle 2.6.2, it records `outcome` in paddle_images.json."""

import json
from pathlib import Path

import numpy as np

LINES, IMAGES = (3, 4, 7), (3, 4, 5, 7)
LINES_LAST, IMAGES_LAST = (3, 7, 4), (3, 5, 7, 4)
VOLUMES, VOLUMES_LAST = (3, 4, 5, 4, 6), (3, 5, 4, 6, 4)


def layer(shape, name, *arguments, **keywords):
    return shape, lambda nn: getattr(nn, name)(*arguments, **keywords)


def function(shape, name, *arguments, **keywords):
    return shape, lambda nn: lambda x: getattr(nn.functional, name)(x, *arguments, **keywords)


def warped(shape, *arguments, **keywords):
    """The grid is made of the input, so that the input's gradient holds the grid's too."""

    def forward(functional, x):
        points = x[:, : len(shape) - 2].transpose([0, *range(2, len(shape)), 1])
        return functional.grid_sample(x, 2.5 * points[:, 1:] ** 3, *arguments, **keywords)

    return shape, lambda nn: lambda x: forward(nn.functional, x)


def mapped(shape, out_shape, align_corners):
    axes = len(out_shape) - 2
    return (
        shape,
        lambda nn: (
            lambda x: nn.functional.affine_grid(x[:, :axes, : axes + 1], out_shape, align_corners)
        ),
    )


def padded(shape, *arguments, **keywords):
    return function(shape, "pad", *arguments, **keywords)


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
    "conv3d": layer(VOLUMES, "Conv3D", 4, 3, 3, padding=1),
    "conv3d_all": layer(VOLUMES, "Conv3D", 4, 6, [2, 3, 1], [2, 1, 3], [1, 0, 2], [3, 1, 1], 2),
    "conv3d_depthwise": layer(VOLUMES, "Conv3D", 4, 4, [3, 2, 2], 2, "same", groups=4),
    "conv3d_last": layer(VOLUMES_LAST, "Conv3D", 4, 2, [1, 2, 2], data_format="NDHWC"),
    "conv3d_reflect": layer(VOLUMES, "Conv3D", 4, 2, 3, padding=1, padding_mode="reflect"),
    "transposed": layer(IMAGES, "Conv2DTranspose", 4, 3, 2, 2),
    "transposed_all": layer(IMAGES, "Conv2DTranspose", 4, 6, [2, 3], [3, 2], [1, 2], [2, 1], 2, 2),
    "transposed_same": layer(IMAGES, "Conv2DTranspose", 4, 4, [3, 4], 2, "same", groups=4),
    "transposed_last": layer(
        IMAGES_LAST, "Conv2DTranspose", 4, 2, 3, 2, [0, 1, 2, 0], data_format="NHWC"
    ),
    "transposed1d": layer(LINES, "Conv1DTranspose", 4, 6, 3, 2, 1, 1, 2, 3),
    "transposed3d": layer(
        VOLUMES, "Conv3DTranspose", 4, 6, [3, 2, 1], 2, [1, 0, 0], 1, [2, 1, 1], 2
    ),
    "transposed3d_depthwise": layer(VOLUMES, "Conv3DTranspose", 4, 4, 2, [2, 1, 1], groups=4),
    "max3d": layer(VOLUMES, "MaxPool3D", [3, 2, 2], [1, 2, 1], [1, 0, 1], return_mask=True),
    "max3d_ceil": layer(VOLUMES_LAST, "MaxPool3D", 2, ceil_mode=True, data_format="NDHWC"),
    "avg3d": layer(VOLUMES, "AvgPool3D", 3, 2, 1),
    "avg3d_inclusive": layer(VOLUMES, "AvgPool3D", 4, 2, 1, True, False, 5),
    "adaptive_avg3d": layer(VOLUMES, "AdaptiveAvgPool3D", [3, None, 4]),
    "adaptive_avg3d_one": layer(VOLUMES_LAST, "AdaptiveAvgPool3D", 1, "NDHWC"),
    "adaptive_max3d": layer(VOLUMES, "AdaptiveMaxPool3D", [2, 3, 4], return_mask=True),
    "batch_norm3d": layer(VOLUMES, "BatchNorm3D", 4),
    "batch_norm_old": layer(IMAGES, "BatchNorm", 4, "relu", dtype="float64"),
    "instance_norm": layer(IMAGES, "InstanceNorm2D", 4),
    "instance_norm1d": layer(LINES, "InstanceNorm1D", 4, 0.25, weight_attr=False, bias_attr=False),
    "instance_norm3d": layer(VOLUMES, "InstanceNorm3D", 4),
    "response_norm": layer(IMAGES, "LocalResponseNorm", 3, 0.5),
    "response_norm_last": layer(LINES_LAST, "LocalResponseNorm", 2, 1.0, 0.5, 2.0, "NLC"),
    "prelu": layer(IMAGES, "PReLU", 4),
    "prelu_last": layer(IMAGES_LAST, "PReLU", 4, data_format="NHWC"),
    "prelu_one": layer(LINES, "PReLU"),
    "pixel_shuffle": layer(IMAGES, "PixelShuffle", 2),
    "pixel_shuffle_last": layer((3, 2, 3, 8), "PixelShuffle", 2, "NHWC"),
    "pixel_unshuffle": layer((3, 2, 3, 6), "PixelUnshuffle", 3),
    "pixel_unshuffle_last": layer((3, 2, 4, 3), "PixelUnshuffle", 2, "NHWC"),
    "channel_shuffle": layer((3, 6, 2, 1), "ChannelShuffle", 2),
    "pad1d": layer(LINES, "Pad1D", [1, 3], "circular"),
    "pad2d": layer(IMAGES, "Pad2D", 2, "replicate"),
    "pad3d": layer(VOLUMES, "Pad3D", [1, 0, 2, 1, 0, 3], "reflect"),
    "pad3d_last": layer(VOLUMES_LAST, "Pad3D", [1, 0, 2, 1, 0, 3], value=2.0, data_format="NDHWC"),
    "zero_pad": layer(IMAGES, "ZeroPad2D", [1, 0, 2, 3]),
    "unfold": layer(IMAGES, "Unfold", [2, 3], [2, 1], [1, 0, 2, 3], [1, 2]),
    "unfold_function": function(IMAGES, "unfold", 3, 2, [0, 1]),
    "fold": layer((3, 12, 10), "Fold", [5, 6], [2, 3], [2, 1], [1, 0, 1, 0], [1, 2]),
    "fold_function": function((3, 8, 6), "fold", [4, 5], 2, 2, [0, 1]),
    "grid": warped(IMAGES),
    "grid_edges": warped(IMAGES, align_corners=False),
    "grid_nearest": warped(IMAGES, "nearest"),
    "grid_border": warped(IMAGES, padding_mode="border", align_corners=False),
    "grid_reflection": warped(IMAGES, padding_mode="reflection"),
    "grid_reflection_edges": warped(IMAGES, "bilinear", "reflection", False),
    "grid3d": warped(VOLUMES),
    "affine_grid": mapped(LINES, [3, 1, 4, 5], True),
    "affine_grid3d": mapped(LINES, [3, 1, 2, 1, 5], False),
}
RESIZED = {  # Paddle finds their coordinates in float32
    "nearest": layer(IMAGES, "UpsamplingNearest2D", [3, 23]),
    "nearest_scaled": layer(IMAGES_LAST, "Upsample", None, [1.1, 2.5], data_format="NHWC"),
    "nearest3d": layer(VOLUMES, "Upsample", None, 1.5, data_format="NCDHW"),
    "linear": function(LINES, "interpolate", [12], mode="linear", data_format="NCW"),
    "bilinear": function(IMAGES, "upsample", None, 2, "bilinear"),
    "bilinear_corners": layer(IMAGES, "UpsamplingBilinear2D", [9, 4]),
    "bilinear_mode": layer(IMAGES, "Upsample", None, [0.7, 1.7], "bilinear", align_mode=1),
    "bilinear_lone": layer(IMAGES, "Upsample", [1, 3], None, "bilinear"),
    "bilinear_kept": layer(IMAGES, "Upsample", None, 1.1, "bilinear"),
    "bicubic": layer(IMAGES, "Upsample", None, [1.5, 0.6], "bicubic"),
    "bicubic_corners": layer(IMAGES_LAST, "Upsample", [8, 9], None, "bicubic", True, 0, "NHWC"),
    "trilinear": layer(VOLUMES, "Upsample", [7, 4, 3], None, "trilinear", data_format="NCDHW"),
    "area": layer(IMAGES, "Upsample", [2, 9], None, "area"),
}
CASES |= RESIZED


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


if __name__ == "__main__":
    import paddle

    paddle.set_default_dtype("float64")
    lines = [f" {json.dumps(case)}: {json.dumps(outcome(paddle, case))}" for case in CASES]
    Path(__file__).with_name("paddle_images.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
