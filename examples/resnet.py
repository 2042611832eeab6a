"""Trains a small residual network. On Fashion-MNIST it passes 90% in two epochs:

dpt-launch -n 2 examples/resnet.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import sys

import dpt
from dpt import nn
from dpt.nn import functional as F

parser = argparse.ArgumentParser(description="Train a small residual network on 28 x 28 images.")
parser.add_argument("--data", metavar="DIR", help="a folder of IDX files (default: MNIST sample)")
parser.add_argument("--epochs", type=int, default=2, help="default: %(default)s")
options = parser.parse_args()
if options.epochs < 1:
    parser.error("--epochs must be at least 1")
is_main = dpt.distributed.get_rank() == 0

try:
    train_set, test_set = (
        dpt.dataset.mnist.train(options.data),
        dpt.dataset.mnist.test(options.data),
    )
except (OSError, ValueError) as error:
    sys.exit(f"error: {error}")
if not all(len(split) and split[0][0].shape == (1, 28, 28) for split in (train_set, test_set)):
    sys.exit(f"error: {options.data} must hold images of 28 x 28 pixels")


def convolution(inputs, outputs):
    return nn.Conv2D(inputs, outputs, 3, padding=1, bias_attr=False)


class Stage(nn.Layer):
    """Halves the image, and then adds to it what two convolutions make of it."""

    def __init__(self, inputs, width):
        super().__init__()
        self.shrink = nn.Sequential(
            convolution(inputs, width), nn.MaxPool2D(2), nn.BatchNorm2D(width), nn.ReLU()
        )
        self.residual = nn.Sequential(
            *(convolution(width, width), nn.BatchNorm2D(width), nn.ReLU()),
            *(convolution(width, width), nn.BatchNorm2D(width)),
        )

    def forward(self, x):
        x = self.shrink(x)
        return F.relu(x + self.residual(x))


dpt.seed(1)
train_loader = dpt.io.DataLoader(train_set, batch_size=64, shuffle=True)
test_loader = dpt.io.DataLoader(test_set, batch_size=250)
model = nn.Sequential(Stage(1, 16), Stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
steps = options.epochs * len(train_loader)
rate = dpt.optimizer.lr.LambdaDecay(0.03, lambda i: min((i + 1) / (0.15 * steps), 1 - i / steps))
optimizer = dpt.optimizer.Momentum(rate, 0.9, model.parameters(), use_nesterov=True)


@dpt.data_parallel
def train_step(images, labels):
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


@dpt.data_parallel
def count_correct(images, labels):
    return (model(images).argmax(axis=1) == labels).sum()


for epoch in range(1, options.epochs + 1):
    model.train()
    loss = 0.0
    for x, y in (batches := dpt.Progress(train_loader, f"epoch {epoch}")):
        batches.note(loss=(batch_loss := train_step(x, y)))
        loss += float(batch_loss) * len(y) / len(train_set)
        rate.step()
    model.eval()
    accuracy = sum(int(count_correct(x, y)) for x, y in test_loader) / len(test_set)
    if is_main:
        print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {accuracy:.2%}")
