import re

from tests import jobs, pages

README = (jobs.ROOT / "README.md").read_text()


def test_the_script_prints_the_same_low_loss_at_any_worker_count():
    script = pages.script_of(README)
    losses = {jobs.run(["-c", script], workers, "cpu_num").stdout for workers in (1, 3)}
    assert len(losses) == 1
    assert float(losses.pop()) < 1


def test_every_page_of_the_manual_is_listed():
    paths = {f"docs/{page.name}" for page in (jobs.ROOT / "docs").glob("*.md")}
    assert set(re.findall(r"\]\((docs/[\w-]+\.md)", README)) == paths
