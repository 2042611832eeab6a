"""Transforms whose results are recorded from Paddle 2.6. To record them again, with its Python:

python tests/vision/transform_cases.py
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

RECORDED = Path(__file__).with_name("paddle_transforms.json")
PIXELS = (np.arange(5 * 7 * 3) ** 2 * 37 % 251).astype("uint8").reshape(5, 7, 3)

# A random transform's range has one value in it.
OF_IMAGES = {
    "shorter side": lambda T: T.Resize(3),
    "bicubic": lambda T: T.Resize((6, 4), "bicubic"),
    "nearest": lambda T: T.Resize([3, 9], "nearest"),
    "centre": lambda T: T.CenterCrop((2, 4)),
    "centre of a small image": lambda T: T.CenterCrop((8, 3)),
    "whole": lambda T: T.RandomCrop((7, 7), padding=(0, 1), fill=(1, 2, 3)),
    "no box fits": lambda T: T.RandomResizedCrop(4, scale=(2, 2), ratio=(0.5, 0.6)),
    "no wide box fits": lambda T: T.RandomResizedCrop(4, scale=(2, 2), ratio=(2, 3)),
    "constant": lambda T: T.Pad((1, 0, 2, 1), (9, 8, 7)),
    "reflect": lambda T: T.Pad((2, 0), padding_mode="reflect"),
    "flips": lambda T: T.Compose([T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)]),
    "rotation": lambda T: T.RandomRotation((30, 30), "bilinear", True, fill=5),
    "affine": lambda T: T.RandomAffine((20, 20), None, (1.2, 1.2), (10, 10, -15, -15), "bilinear"),
    "moved": lambda T: lambda x: T.affine(x, -40, (2, -1), 0.9, 12, center=(2, 1)),
    "brightness": lambda T: T.ColorJitter(brightness=(1.3, 1.3)),
    "contrast": lambda T: lambda x: T.adjust_contrast(x, 0.6),
    "saturation": lambda T: T.SaturationTransform((1.5, 1.5)),
    "grey": lambda T: T.Grayscale(),
    "erased": lambda T: lambda x: T.erase(x, 1, 2, 2, 3, np.array([1, 2, 3])),
    "transposed": lambda T: T.Transpose(),
    "inputs": lambda T: T.Compose([T.CenterCrop(2), T.ToTensor(), T.Normalize([0, 1, 2], 0.5)]),
    "last": lambda T: T.Compose([T.CenterCrop(2), T.Normalize(9, [1, 2, 4], "HWC", True)]),
    "grey inputs": lambda T: T.Compose([T.Grayscale(), T.CenterCrop(2), T.Normalize([9], [2])]),
}
OF_TENSORS = {
    "tensor brightness": lambda T: T.BrightnessTransform((1.3, 1.3)),
    "tensor contrast": lambda T: lambda x: T.adjust_contrast(x, 1.6),
    "tensor saturation": lambda T: T.SaturationTransform((0.4, 0.4)),
    "tensor hue": lambda T: T.HueTransform((-0.3, -0.3)),
    "tensor grey": lambda T: T.Grayscale(3),
}


def result(T, name):
    if name in OF_TENSORS:
        return np.array(OF_TENSORS[name](T)(T.to_tensor(Image.fromarray(PIXELS[:2, :3]))))
    return np.array(OF_IMAGES[name](T)(Image.fromarray(PIXELS)))


if __name__ == "__main__":
    from paddle.vision import transforms

    lines = []
    for name in OF_IMAGES | OF_TENSORS:
        array = result(transforms, name)
        lines.append(
            f'"{name}": {json.dumps([array.dtype.name, array.shape, array.tobytes().hex()])}'
        )
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
