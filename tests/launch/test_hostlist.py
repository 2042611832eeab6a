import pytest

from launch.cli import main as command
from launch.planning import hostlist
from launch.remote import agent_link


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "hosts").write_bytes(data)
        return list(hostlist.read_hostfile(tmp_path / "hosts").items())

    return read


@pytest.mark.parametrize(
    "data",
    [
        b"b slots=2\na.x slots=1\n",
        b"\xef\xbb\xbf# rack 1\r\n\r\n b:2 # new\r\na.x : 1",
        b"b\tSlots = 2  max_slots=8\ra.x 1\r",
        b"b\na.x\nB\n",
    ],
)
def test_a_host_file_as_people_write_it(data, read):
    assert read(data) == [("b", 2), ("a.x", 1)]


@pytest.mark.parametrize(
    "entry", ["-v", "b;c", "$(b)", "b c", "b,c", "ada@b", "b:", "b:0", "b:-1", "b slots=two", "é"]
)
def test_a_bad_entry_names_its_line(entry, read):
    with pytest.raises(ValueError, match="hosts, line 3: "):
        read(f"a\n\n{entry}\n".encode())


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"# a\n", "no host"), ("a".encode("utf-16"), "UTF-8"), (b"a\n" * 2**20, "1 MiB")],
    ids=["empty", "utf-16", "huge"],
)
def test_a_bad_file(data, message, read):
    with pytest.raises(ValueError, match=message):
        read(data)


@pytest.fixture
def dry_run(monkeypatch, capsys):
    """The words of a dry run on hosts with these cores and GPUs. Host c has no GPU."""
    sizes = {"a": (8, 2), "b": (4, 1), "c": (2, 0)}
    has = {
        name: {"cores": cores, "gpus": gpus, "missing": [], "why_no_gpus": "No GPU"}
        for name, (cores, gpus) in sizes.items()
    }
    monkeypatch.setattr(
        agent_link, "survey", lambda hosts, *_: ({name: has[name] for name in hosts}, [])
    )
    monkeypatch.setattr("os.environ", {})

    def dry_run(flags):
        with pytest.raises(SystemExit):
            command.main(["--dry-run", "--hosts", *flags.split(), "-m", "train"])
        return capsys.readouterr()

    return dry_run


@pytest.mark.parametrize(
    ("flags", "backend", "ranks"),
    [
        ("a:2,b:1", "mpi", ["a, cpu, threads: 4"] * 2 + ["b, cpu, threads: 4"]),
        ("a:4,b -n 1", "mpi", ["a, cpu, threads: 8", "b, cpu, threads: 4"]),
        ("a:1,b -n cpu", "mpi", ["a, cpu, threads: 8"] + ["b, cpu, threads: 1"] * 4),
        ("a,b --bitwise-shards 2", "mpi", ["a, cpu, threads: 1", "b, cpu, threads: 1"]),
        (
            "a,b -n gpu",
            "nccl",
            [f"{at}, threads: 4" for at in ("a, gpu:0", "a, gpu:1", "b, gpu:0")],
        ),
    ],
)
def test_each_host_has_its_own_cores_and_gpus(flags, backend, ranks, dry_run):
    lines = dry_run(flags).out.splitlines()
    assert f"backend   {backend}" in lines
    assert [line[10:] for line in lines if line.startswith("rank")] == ranks


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a:4,b:4 -n 8", "8 is more than the 4 that a has"),
        ("a:2,b:2 --device gpu", "the number visible on b is 1"),
        ("a,c --device auto", "host c: No GPU"),
        ("a,b --backend shm", "within one host"),
        ("a,b --check", "--check runs on this machine"),
        ("a:1000,b:1000", "at most 1024 workers"),
        (",", "--hosts names no host"),
    ],
)
def test_refusals(flags, message, dry_run):
    assert message in dry_run(flags).err
