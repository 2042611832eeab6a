"""memory.py's `fine_tune` under PyTorch's plain DistributedDataParallel, for torchrun."""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).train()
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
ids = torch.randint(10_000, (2, 512)).chunk(dist.get_world_size())[dist.get_rank()]
for _ in range(2):
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

dist.barrier()
if dist.get_rank() == 0:
    print(flush=True)
    sys.stdin.readline()
dist.barrier()
dist.destroy_process_group()
