"""Trains a U-Net to take the noise out of pictures. Each of these prints the same results:

python examples/unet.py --data FOLDER
dpt-launch -n 2 examples/unet.py --data FOLDER
CPU_NUM=2 python examples/unet.py --data FOLDER
"""

import argparse
import math
import sys
import tempfile

import numpy as np
from PIL import Image, ImageDraw  # pip install pillow

import dpt
from dpt import nn
from dpt.vision import transforms as T

SIDE, NOISE, BATCH = 32, 0.2, 8

parser = argparse.ArgumentParser(description="Train a U-Net to take the noise out of pictures.")
parser.add_argument("--data", metavar="DIR", help="any folder of images (default: draw some)")
parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
parser.add_argument("--checkpoint", metavar="FOLDER", help="save there, and resume from there")
options = parser.parse_args()
if options.epochs < 1:
    parser.error("--epochs must be at least 1")


def draw_pictures(folder):
    rng = np.random.default_rng(0)
    for number in range(200):
        background, *colours = map(tuple, rng.integers(256, size=(4, 3)).tolist())
        picture = Image.new("RGB", (48, 48), background)
        for colour in colours:
            corners = np.sort(rng.integers(48, size=(2, 2)), axis=0).ravel().tolist()
            ImageDraw.Draw(picture).ellipse(corners, colour)
        picture.save(f"{folder}/{number:03}.png")


class Noisy(dpt.io.Dataset):
    """A sample is a picture with noise added, and the picture itself."""

    def __init__(self, pictures, *transforms):
        self.pictures, self.transform = pictures, T.Compose([*transforms, T.ToTensor()])

    def __getitem__(self, index):
        clean = self.transform(*self.pictures[index]).numpy()
        return clean + NOISE * dpt.io.get_rng().standard_normal(clean.shape, "float32"), clean

    def __len__(self):
        return len(self.pictures)


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, padding=1), nn.ReLU())


class UNet(nn.Layer):
    """Joins its features to what a smaller U-Net makes of them at half the size."""

    def __init__(self, inputs, width, depth):
        super().__init__()
        self.encode, self.decode = convolution(inputs, width), convolution(2 * width, width)
        inner = UNet(width, 2 * width, depth - 1) if depth > 1 else convolution(width, 2 * width)
        self.coarse = nn.Sequential(
            nn.MaxPool2D(2), inner, nn.Conv2DTranspose(2 * width, width, 2, 2)
        )

    def forward(self, x):
        x = self.encode(x)
        return self.decode(dpt.concat([x, self.coarse(x)], axis=1))


if options.data is None:
    scratch = tempfile.TemporaryDirectory()  # it goes when the script ends
    draw_pictures(scratch.name)
    options.data = scratch.name
try:
    pictures = dpt.vision.datasets.ImageFolder(options.data)
except (OSError, RuntimeError) as error:
    sys.exit(f"error: {error}")
if len(pictures) < 5:
    sys.exit(f"error: {options.data} must hold at least 5 images")

dpt.seed(1)
seen, unseen = dpt.io.random_split(pictures, [0.8, 0.2])
train_set = Noisy(seen, T.RandomResizedCrop(SIDE, (0.5, 1)), T.RandomHorizontalFlip())
test_set = Noisy(unseen, T.Resize(SIDE), T.CenterCrop(SIDE))

model = dpt.Model(nn.Sequential(UNet(3, 16, depth=2), nn.Conv2D(16, 3, 1)))
steps = options.epochs * math.ceil(len(train_set) / BATCH)
rate = dpt.optimizer.lr.CosineAnnealingDecay(0.005, steps)
model.prepare(dpt.optimizer.Adam(rate, parameters=model.parameters()), nn.MSELoss())
try:
    model.fit(train_set, test_set, BATCH, options.epochs, save_dir=options.checkpoint, verbose=1)
except OSError as error:  # such as a broken image
    sys.exit(f"error: {error}")

(loss,) = model.evaluate(test_set, BATCH, verbose=0)["loss"]
if dpt.distributed.get_rank() == 0:
    print(f"PSNR: {-20 * math.log10(NOISE):.1f} dB before, {-10 * math.log10(loss):.1f} dB after")
