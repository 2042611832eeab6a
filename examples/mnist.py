"""Trains a small network on handwritten digits. Each of these prints the same results:

python examples/mnist.py
dpt-launch -n 2 examples/mnist.py
CPU_NUM=2 python examples/mnist.py
"""

import argparse
import sys

import dpt
from dpt import nn
from dpt.nn import functional as F

parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
parser.add_argument("--data", metavar="DIR", help="a folder of IDX files (default: a sample)")
parser.add_argument("--epochs", type=int, default=5, help="default: %(default)s")
parser.add_argument("--checkpoint", metavar="FOLDER", help="save there, and resume from there")
parser.add_argument("--tensorboard", metavar="FOLDER", help="log there, with tensorboardX")
options = parser.parse_args()
if options.epochs < 1:
    parser.error("--epochs must be at least 1")
is_main = dpt.distributed.get_rank() == 0
sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # for any folder's name
if is_main and options.tensorboard:
    from tensorboardX import SummaryWriter  # pip install tensorboardX

    writer = SummaryWriter(options.tensorboard)

try:
    train_set = dpt.dataset.mnist.train(options.data)
    test_set = dpt.dataset.mnist.test(options.data)
except (OSError, ValueError) as error:
    sys.exit(f"error: {error}")
for split in (train_set, test_set):
    if not len(split) or split[0][0].shape != (1, 28, 28):
        sys.exit(f"error: {options.data} must hold images of 28 x 28 pixels")
if is_main:
    origin = "the bundled MNIST sample" if options.data is None else options.data
    print(f"Data: {origin}, {len(train_set):,} images to train and {len(test_set):,} to test")

dpt.seed(1)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = dpt.optimizer.Momentum(0.05, 0.9, parameters=model.parameters())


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


train_loader = dpt.io.DataLoader(train_set, batch_size=64, shuffle=True)
test_loader = dpt.io.DataLoader(test_set, batch_size=500)

progress = {"epoch": 1, "loss": 0.0}
if options.checkpoint:
    checkpointer = dpt.Checkpointer(
        options.checkpoint, model=model, optimizer=optimizer, loader=train_loader, progress=progress
    )
    if checkpointer.restore() and is_main:
        print(f"Resumed with {progress['epoch'] - 1} epochs done")

for epoch in range(progress["epoch"], options.epochs + 1):
    optimizer.set_lr(0.05 * (1 - (epoch - 1) / options.epochs))
    for x, y in (batches := dpt.Progress(train_loader, f"epoch {epoch}")):
        batches.note(loss=(loss := train_step(x, y)))
        progress["loss"] += float(loss) * len(y) / len(train_set)
    accuracy = sum(int(count_correct(x, y)) for x, y in test_loader) / len(test_set)
    if is_main:
        print(f"epoch {epoch}: loss {progress['loss']:.4f}, test accuracy {accuracy:.2%}")
    if is_main and options.tensorboard:
        writer.add_scalar("train/loss", progress["loss"], epoch)
        writer.add_scalar("test/accuracy", accuracy, epoch)
    progress.update(epoch=epoch + 1, loss=0.0)
    if options.checkpoint:
        checkpointer.save()
