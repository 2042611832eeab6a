"""Prints what each rank of a job saw of DataLoaders with a batch_sampler or a collate_fn."""

import json

import numpy as np

import collectives
import dpt
from dpt.io import DataLoader
from dpt.nn import functional as F

rank = dpt.distributed.get_rank()
BATCHES = [[4, 0, 2, 1], [3], [1, 1, 5]]
TEXTS = [np.ones(length, np.float32) for length in range(6)]


class Numbers(dpt.io.Dataset):
    def __init__(self):
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return index

    def __len__(self):
        return 6


def pad(texts):
    width = max(map(len, texts))
    padded = np.stack([np.pad(text, (0, width - len(text))) for text in texts])
    return {"rows": padded, "time_major": padded.T, "width": np.array(width)}


def ragged(texts):
    return texts, np.array([len(text) for text in texts])


def error_of(loader):
    try:
        for batch in loader:
            copy(batch)
    except (ValueError, IndexError) as error:
        return str(error)


copy = dpt.data_parallel(lambda x: x + 0)
padding = dpt.data_parallel(lambda b: b["rows"].sum(1) + b["time_major"].sum(0) + 10 * b["width"])
pooled = dpt.data_parallel(lambda texts, lengths: F.sequence_pool(texts, "sum") + 10 * lengths)

data = Numbers()
seen = {"sampled": [copy(x).tolist() for x in DataLoader(data, batch_sampler=BATCHES)]}
seen["read"] = data.read
seen["padded"] = [
    padding(batch).tolist() for batch in DataLoader(TEXTS, batch_sampler=BATCHES, collate_fn=pad)
]
loader = DataLoader(TEXTS, batch_sampler=BATCHES, collate_fn=ragged)
seen["ragged"] = [pooled(*batch).tolist() for batch in loader]

# All samples are equal, so only the indices can give these samplers away.
diverging = [[0, 1], [2, 3], [4, 3 + rank]]
seen["errors"] = [
    error_of(DataLoader([0] * 6, batch_sampler=diverging, collate_fn=collate_fn))
    for collate_fn in (None, np.array)
]
seen["outside"] = error_of(DataLoader(range(6), batch_sampler=[[0, 1, 6]]))

ranks = collectives.init().all_gather_object(seen)
if rank == 0:
    print(json.dumps(ranks))
