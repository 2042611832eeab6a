import numpy as np
import pytest

import dpt
from dpt.compiler.memory import plan_memory
from dpt.compiler.schedule import is_joint
from dpt.ir.placement import Sharded
from tests.compiler.programs import classifier, named, stages, whole_program


@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize("shards", [1, 3])
def test_every_pass_gives_a_valid_program(rows, shards):
    program = classifier(rows, penalty=0.1)
    for shard in range(shards):
        results = stages(program, shards, shard, sums_on_read=True)
        assert list(results)[-1] == "localize"
        for result in results.values():
            result.verify()
            assert "matmul" in str(result)


@pytest.mark.parametrize(("rows", "shares"), [(7, [3, 2, 2]), (1, [1, 0, 0])])
def test_each_shard_multiplies_only_its_own_rows(rows, shares):
    program = classifier(rows)
    for shard, share in enumerate(shares):
        products = named(stages(program, 3, shard)["localize"], "matmul")
        work = sum(np.prod(p.inputs[0].shape) * p.output.shape[1] for p in products)
        assert work == share * (2 * 8 * 16 + 3 * 16 * 3)


def test_a_fixed_size_program_is_sharded_too():
    dpt.enable_static()
    x = dpt.static.data("x", [32, 4])
    loss = dpt.static.nn.fc(dpt.static.nn.fc(dpt.tanh(x), 8), 2).mean()
    dpt.optimizer.SGD().minimize(loss)
    recorder = dpt.static.default_main_program()._recorder
    program = dpt.static.request.Request(recorder, {"x": np.zeros((32, 4))}, [loss]).program()
    local = stages(program, 3, 2)["localize"]
    assert not named(local, "all_gather")
    assert all(10 in product.inputs[0].shape for product in named(local, "matmul"))


@pytest.mark.parametrize("penalty", [0, 0.1])
def test_a_plain_network_needs_a_count_and_one_bucket(penalty):
    scheduled = stages(classifier(7, penalty), 3)["schedule"]
    count, bucket = named(scheduled, "all_reduce")
    assert not named(scheduled, "all_gather")
    assert [value.shape for value in count.outputs] == [(), ()]
    assert sum(value.nbytes for value in bucket.outputs) == 4 * (9 * 16 + 17 * 3 + 1)
    order = scheduled.operations
    assert order.index(count) < order.index(named(scheduled, "matmul")[0])


def test_a_full_bucket_leaves_before_the_backward_pass_ends():
    scheduled = stages(classifier(7), 2, bucket_bytes=64)["schedule"]
    buckets, order = named(scheduled, "all_reduce"), scheduled.operations
    assert len(buckets) > 2
    assert order.index(buckets[1]) < order.index(named(scheduled, "matmul")[-1])


def test_the_split_is_derived_through_a_reshape():
    program = whole_program(lambda x: [x.reshape([-1]).exp().sum()], x=np.zeros((5, 9)))
    (exp,) = named(stages(program, 2)["partition"], "exp")
    assert exp.output.placement == Sharded(0, (27, 18))


def test_noise_of_the_batch_size_is_drawn_in_shards():
    program = whole_program(lambda x: [x.sum() + dpt.rand([5, 4]).sum()], x=np.zeros((5, 9)))
    (draw,) = named(stages(program, 2)["partition"], "random")
    assert draw.output.placement == Sharded(0, (3, 2))


def test_class_weights_and_masks_can_be_arguments():
    def build(x, mask, weights):
        return [(x * (weights / weights.max()) * mask.unsqueeze(1)).sum()]

    program = whole_program(build, x=np.zeros((6, 4)), mask=np.zeros(6), weights=np.ones(4))
    partitioned = stages(program, 2)["partition"]
    assert not named(partitioned, "all_gather")
    assert named(partitioned, "sum")[0].inputs[0].placement == Sharded(0, (3, 3))


def test_an_op_without_a_rule_gets_its_input_gathered():
    program = whole_program(lambda x: [x.exp().cumsum(0).sum()], x=np.zeros((5, 2)))
    (gather,) = named(stages(program, 2)["partition"], "all_gather")
    assert gather.attrs["cause"] == "cumsum"
    assert "test_passes.py" in gather.source


def test_the_update_of_a_parameter_is_one_loop_that_reads_the_buckets():
    local = stages(classifier(7), 2, sums_on_read=True)["localize"]
    memory = plan_memory(local, reuse=True)
    bucket = named(local, "all_reduce")[-1]
    gradients = [value for value in bucket.outputs if value.shape]
    assert len(gradients) == 4
    for gradient in gradients:
        (update,) = local.consumers()[gradient]
        assert update.type == "fused"
        assert len(update.outputs) == 2
        assert all(value in memory.state for value in update.outputs)


@pytest.mark.parametrize("shards", [1, 2])
def test_no_state_is_written_while_the_step_is_joint(shards):
    local = stages(classifier(7), shards)["localize"]
    state = plan_memory(local, reuse=True).state
    writers = [i for i, x in enumerate(local) if x.type != "load" and state.keys() & x.outputs]
    assert min(writers) > max(i for i, operation in enumerate(local) if is_joint(operation))


def test_buffers_are_reused():
    def build(x):
        for _ in range(10):
            x = x @ dpt.eye(64)
        return [x]

    local = stages(whole_program(build, x=np.zeros((4096, 64), "float32")), 1)["localize"]
    one = 4096 * 64 * 4
    assert plan_memory(local, reuse=True).scratch_bytes < 3.5 * one
    assert plan_memory(local, reuse=False).scratch_bytes > 11 * one
