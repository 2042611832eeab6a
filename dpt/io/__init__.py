"""Getting data into steps."""

from dpt.io.datasets import Dataset, Subset, TensorDataset, random_split
from dpt.io.loader import DataLoader, local
from dpt.io.readers import DataFeeder
from dpt.io.samplers import BatchSampler

__all__ = [
    "BatchSampler",
    "DataFeeder",
    "DataLoader",
    "Dataset",
    "Subset",
    "TensorDataset",
    "local",
    "random_split",
]
