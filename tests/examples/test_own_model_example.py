from tests import jobs


def test_any_number_of_workers_finds_the_bias_that_made_the_data():
    alone, shared = (jobs.run([jobs.ROOT / "examples/own_model.py"], n).stdout for n in (1, 3))
    assert alone == shared
    assert abs(float(alone.split()[-1]) - 3) < 0.02
