"""Getting data into steps."""

from dpt.io.datasets import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from dpt.io.loader import DataLoader
from dpt.io.own_rows import local
from dpt.io.readers import DataFeeder
from dpt.io.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequenceSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from dpt.ops.random import get_rng

__all__ = [
    "BatchSampler",
    "ConcatDataset",
    "DataFeeder",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequenceSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "get_rng",
    "local",
    "random_split",
]
