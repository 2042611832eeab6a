"""Tunes a pretrained ResNet or ViT to classify a folder of images. Run it again to resume:

python examples/finetune_images.py --data pets
dpt-launch -n 2 examples/finetune_images.py --data pets --model microsoft/resnet-50

The folder has a subfolder for each class, as in pets/cat/1.jpg, and a fifth of it is held out. Or
it is split already, as in pets/train/cat/1.jpg and pets/val/cat/2.jpg.
"""

import os

import finetuning

import dpt
from dpt.nn import functional as F
from dpt.vision import transforms as T
from dpt.vision.datasets import DatasetFolder

HELD_OUT = 0.2
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers

parser = finetuning.parser_for(
    "Tune a ResNet or a ViT to classify images.",
    model="timm/resnet18.a1_in1k",
    data="a folder with a subfolder for each class",
    epochs=5,
    batch_size=16,
    learning_rate=5e-4,
)
options = finetuning.options_of(parser)


def transforms_for(config):
    """Those for training and for testing, which prepare images as in the model's pretraining."""
    if own := config.get("pretrained_cfg"):  # timm's
        size, mean, std = own["input_size"][1:], own["mean"], own["std"]
        method = own.get("interpolation", "bicubic")
    else:
        own = finetuning.model_file(options.model, "preprocessor_config.json")
        size, mean, std = own["size"], own["image_mean"], own["image_std"]
        sides = size if isinstance(size, dict) else {"shortest_edge": size}
        size = [sides.get(side) or sides["shortest_edge"] for side in ("height", "width")]
        mean, std = (mean, std) if own.get("do_normalize", True) else (0, 1)
        method = FILTERS.get(own.get("resample"), "bilinear")
    scaled = round(max(size) / own["crop_pct"]) if own.get("crop_pct") else size
    varied = [T.RandomResizedCrop(size, (0.5, 1), interpolation=method), T.RandomHorizontalFlip()]
    fixed = [T.Resize(scaled, method), T.CenterCrop(size)]
    return [T.Compose([*first, T.ToTensor(), T.Normalize(mean, std)]) for first in (varied, fixed)]


dpt.seed(1)
with finetuning.reporting_bad_input():
    splits = {path.name.lower(): path for path in options.data.iterdir() if path.is_dir()}
    tests = [splits[x] for x in ("val", "valid", "validation", "test") if x in splits]
    roots = [splits["train"], *tests[:1]] if "train" in splits else [options.data]
    train_set, test_set = DatasetFolder(roots[0]), DatasetFolder(roots[-1])
    if len(set(train_set.targets)) < 2 or train_set.classes != test_set.classes:
        where = " and ".join(map(str, roots))
        raise ValueError(f"{where} must have images in the same two or more subfolders.")
    model = dpt.models.from_pretrained(
        options.model, task="image-classification", id2label=dict(enumerate(train_set.classes))
    )
    train_set.transform, test_set.transform = transforms_for(model.config)
files = [os.path.relpath(path, options.data) for path, _ in train_set.samples]
if len(roots) == 1:
    order, held_out = dpt.randperm(len(files)).tolist(), max(1, round(HELD_OUT * len(files)))
    train_set = dpt.io.Subset(train_set, order[held_out:])
    test_set = dpt.io.Subset(test_set, order[:held_out])

# A short last batch would give batch norm poor statistics.
batches = {"batch_size": min(options.batch_size, len(train_set)), "num_workers": 2}
train_loader = dpt.io.DataLoader(train_set, shuffle=True, drop_last=True, **batches)
test_loader = dpt.io.DataLoader(test_set, **batches)
schedule = finetuning.warm_up_and_decay(options.learning_rate, options.epochs * len(train_loader))
optimizer = dpt.optimizer.AdamW(schedule, parameters=model.parameters())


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


steps, loaders = (train_step, count_correct), (train_loader, test_loader)
finetuning.tune_classifier(options, files, "images", model, optimizer, schedule, steps, loaders)
