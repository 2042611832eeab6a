"""Prints what each rank of a job saw of its DataLoaders."""

import json

import numpy as np

import collectives
import dpt
from dpt.io import DataLoader

rank = dpt.distributed.get_rank()


class Ids(dpt.io.Dataset):
    def __init__(self, length, shift=0):
        self.length, self.shift, self.read = length, shift, []

    def __getitem__(self, index):
        self.read.append(index)
        return {"id": index + self.shift * (index > 0), "pair": (np.float32([index, -index]), 0.5)}

    def __len__(self):
        return self.length


@dpt.data_parallel
def ids_of(batch):
    return batch["id"] + 0


def error_of(loader):
    try:
        for batch in loader:
            ids_of(batch)
    except ValueError as error:
        return str(error)


seen = {"batches": [], "read": []}
data = Ids(13)
loader = DataLoader(data, batch_size=4, shuffle=True)
for _ in range(3):
    for batch in loader:
        seen["batches"].append(ids_of(batch).tolist())
        seen["read"].append(data.read)
        data.read = []

seen["eager"] = [batch["pair"][0][:, 1].tolist() for batch in DataLoader(Ids(5), batch_size=4)]

loader, seen["interrupted"] = DataLoader(Ids(8), batch_size=4), []
for batch in loader:
    seen["interrupted"] += ids_of(batch).tolist()
    if rank == 0:
        sum(int(alone["id"].sum()) for alone in loader)

seen["local"] = ids_of({"id": dpt.io.local(np.full(rank + 1, rank))}).tolist()
seen["errors"] = [
    error_of(DataLoader(Ids(8, shift=rank), batch_size=4)),
    error_of(DataLoader(Ids(8 + rank), batch_size=4)),
]

dpt.enable_static()
total = dpt.static.data("id", [-1], "int64").sum()
main, executor = dpt.static.default_main_program(), dpt.static.Executor()
seen["static"] = [
    int(executor.run(program, {"id": batch["id"]}, [total])[0])
    for program in (main, dpt.static.CompiledProgram(main))
    for batch in DataLoader(Ids(5), batch_size=4)
]

ranks = collectives.init().all_gather_object(seen)
if rank == 0:
    print(json.dumps(ranks))
