import pytest

import collectives
import dpt


def test_init_warns_that_cpu_num_cannot_apply(monkeypatch):
    monkeypatch.setenv("CPU_NUM", " 2 ")
    with pytest.warns(RuntimeWarning, match="CPU_NUM=2 .* dpt-launch") as caught:
        assert collectives.init().size == 1
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_nothing_else_warns(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "1")
    collectives.init()
    monkeypatch.setenv("CPU_NUM", "2")
    assert dpt.distributed.broadcast_object(3) == 3
