"""Prints a number for each augmented image that a step gets, without and with threads."""

import json
import sys

import dpt
from dpt.io import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler
from dpt.vision import transforms as T

changes = T.RandomResizedCrop(4), T.RandomAffine(20), T.ColorJitter(0.5), T.RandomErasing()
folder = dpt.vision.datasets.DatasetFolder(sys.argv[1], transform=T.Compose(changes))
total = dpt.data_parallel(lambda images, labels: images.astype("int64").sum([1, 2, 3]) + labels)


def totals(threads):
    dpt.seed(1)
    for sampler in RandomSampler(folder), WeightedRandomSampler(range(1, 8), 7):
        for _ in range(2):
            batches = BatchSampler(sampler=sampler, batch_size=5)
            for batch in DataLoader(folder, batch_sampler=batches, num_workers=threads):
                yield from total(*batch).tolist()


seen = [list(totals(threads)) for threads in (0, 2)]
if dpt.distributed.get_rank() == 0:
    print(json.dumps(seen))
