"""The nccl backend, for arrays on GPUs."""
