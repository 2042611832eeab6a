"""dpt, on as many workers as it is launched with."""

import argparse
import dataclasses

import dpt_architectures
import dpt_models
from architectures import Architecture
from workloads import serve, workload_named

import dpt
from dpt.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload")
parser.add_argument("--spread", type=int, help="enlarges the table of `bow`")
parser.add_argument("--eager", action="store_true", help="without the decorator")
parser.add_argument("--bfloat16", action="store_true", help="under auto_cast")
options = parser.parse_args()

workload = workload_named(options.workload)
if options.spread:
    workload = dataclasses.replace(workload, spread=options.spread)
is_published = isinstance(workload, Architecture)
model, optimizer = (dpt_architectures if is_published else dpt_models).build(workload)


def loss_of(*batch):
    return F.cross_entropy(model(*batch[:-1]), batch[-1])


def loss_in_bfloat16(*batch):
    with dpt.amp.auto_cast(dtype="bfloat16"):
        return loss_of(*batch)


def train(*batch):
    loss = (loss_in_bfloat16 if options.bfloat16 else loss_of)(*batch)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


train_step = train if options.eager else dpt.data_parallel(train)


def step(*batch):
    return float(train_step(*batch))


@dpt.no_grad()
def untrained_loss(batch):
    model.eval()
    loss = float(loss_of(*(x[:1] for x in batch)))
    model.train()
    return loss


if __name__ == "__main__":
    batches, world = workload.batches(), dpt.distributed
    checked = untrained_loss(batches[0]) if is_published and not workload.is_repeatable else None
    serve(step, batches, world.get_rank(), world.broadcast_object, untrained_loss=checked)
