"""Two hosts on one machine, for tests and benchmarks. Needs root, iproute2 and util-linux.

    with two_hosts(rate="100mbit") as cluster:
        job = cluster.mpiexec(["train.py"], ranks_per_host=2)
        print(job.stdout, cluster.bytes_sent())

Each host has its own network, name, processes, /proc, /dev/shm and TMPDIR. Other files are shared,
as on a cluster. The namespaces have no names, and end with the process that made them. Logins go
through a stand-in for ssh, or with `real_ssh` through OpenSSH, with keys of their own.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import psutil

from tests.jobs import BIN, IS_OPEN_MPI, ROOT

HOSTS = {"host-a": "10.77.0.1", "host-b": "10.77.0.2"}
FIRST, SECOND = HOSTS
UNUSED_ADDRESS = "10.77.0.9"

_SHELL = Path(__file__).with_name("remote_shell.py")
_NAMESPACES = ["--net", "--uts", "--ipc", "--mount", "--pid"]
_BOOT = """
hostname "$1" && mount --bind "$2" /etc/hosts && mount -t sysfs none /sys &&
mount -t tmpfs none /dev/shm && shift 2 && exec "$@"
"""
_SSHD = "/usr/sbin/sshd"
_START_SSHD = 'mount -t tmpfs none /run && mkdir -m 755 /run/sshd && exec "$@"'
_SSHD_CONFIG = """
ListenAddress {at}
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
AuthenticationMethods publickey
PermitUserRC no
PidFile none
StrictModes no
SetEnv {variables}
"""
_SSH_CONFIG = """
BatchMode yes
IdentitiesOnly yes
IdentityFile {folder}/key
UserKnownHostsFile {folder}/known_hosts
"""


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._inits, self._ssh_servers = {}, []
        self.login_variables = {
            "PATH": f"{folder}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(folder),
            "TMPDIR": "/dev/shm",
            # UCX would notice that both hosts run on one kernel, and go round the link.
            "UCX_TLS": "tcp,self",
            "UCX_NET_DEVICES": "eth0",
        }

    def command(self, arguments, host=FIRST):
        """The arguments that run `arguments` on a host, as the child of the process they start."""
        enter = [shutil.which("nsenter"), f"--target={self._inits[host].pid}", *_NAMESPACES]
        return [*enter, "--wd=.", *map(str, arguments)]

    def variables(self, env=None):
        """The environment of a user on the first host, whose `ssh` reaches the second."""
        path = f"{self._folder}:{BIN}:{os.environ['PATH']}"
        own = {**self.login_variables, "PATH": path, "PYTHONPATH": str(ROOT)}
        return {**os.environ, **own, **(env or {})}

    def run(self, arguments, env=None, check=True, timeout=120, **options):
        """Run a command on the first host. Unless `check` is off, it must succeed."""
        job = subprocess.run(
            self.command(arguments),
            env=self.variables(env),
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            **options,
        )
        assert not check or not job.returncode, f"{job.returncode}\n{job.stdout}\n{job.stderr}"
        return job

    def mpiexec(self, program, ranks_per_host=1, env=None, **options):
        """Run `python *program` under bare mpiexec. `ranks_per_host` may be a pair."""
        counts = [ranks_per_host] * 2 if isinstance(ranks_per_host, int) else ranks_per_host
        hosts = ",".join(f"{host}:{count}" for host, count in zip(HOSTS, counts, strict=True))
        arguments = [BIN / "mpiexec", "-host", hosts, "-n", sum(counts)]
        if IS_OPEN_MPI:
            arguments += ["--allow-run-as-root", "--bind-to", "none"]
            arguments += [word for name in ["PYTHONPATH", *(env or {})] for word in ("-x", name)]
        return self.run([*arguments, sys.executable, *program], env, **options)

    def bytes_sent(self):
        """How much each host has put on the link so far, as a pair."""
        return tuple(self._link(host)["stats64"]["tx"]["bytes"] for host in HOSTS)

    def limit_rate(self, rate):
        """Limit the link in each direction, in the units of tc: "100mbit", "1gbit"."""
        for host in HOSTS:
            self._on(
                host, f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 50ms"
            )

    def set_link(self, host, state):
        """With "down", the host runs on but nothing reaches it, as if its cable were pulled."""
        self._on(host, f"ip link set eth0 {state}")
        if state == "up":
            self._await_link()
            for each in HOSTS:  # or it would go on taking its peer for unreachable
                self._on(each, "ip neighbour flush all")

    def processes(self, host):
        """psutil's processes that live on a host, other than its login server."""
        init = self._inits[host]
        own, found = os.readlink(f"/proc/{init.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                is_there = os.readlink(f"/proc/{process.pid}/ns/pid") == own
                is_server = process == init or process in self._ssh_servers
                if is_there and not is_server and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def login_server(self, host):
        """psutil's process that answers `ssh`. Suspend it for a host that never answers."""
        return self._inits[host]

    def _boot(self, host, stack):
        serve = [sys.executable, "-IS", _SHELL, "--serve", self._folder / host]
        boot = ["sh", "-c", _BOOT, "sh", host, self._folder / "hosts", *serve]
        holder = subprocess.Popen(
            ["unshare", *_NAMESPACES, "--kill-child", "--mount-proc", *boot],
            env=self.login_variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(holder)
        stack.callback(holder.kill)
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise unittest.SkipTest(f"cannot make hosts out of namespaces: {answer}")
        (self._inits[host],) = psutil.Process(holder.pid).children()

    def _connect(self):
        first, second = (self._inits[host].pid for host in HOSTS)
        pair = f"ip link add eth0 netns {first} type veth peer name eth0 netns {second}"
        if error := subprocess.run(pair.split(), capture_output=True, text=True).stderr:
            raise unittest.SkipTest(f"cannot join two network namespaces: {error.strip()}")
        for host, address in HOSTS.items():
            self._on(host, f"ip address add {address}/24 dev eth0")
            self._on(host, "ip link set lo up")
            self._on(host, "ip link set eth0 up")
        self._await_link()

    def _use_openssh(self, stack):
        folder, key = self._folder, self._folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (folder / "known_hosts").write_text(f"* {(folder / 'key.pub').read_text()}")
        (folder / "ssh_config").write_text(_SSH_CONFIG.format(folder=folder))
        (folder / "ssh").write_text(
            f'#!/bin/sh\nexec "{shutil.which("ssh")}" -F "{folder}/ssh_config" "$@"\n'
        )
        variables = " ".join(f"{name}={value}" for name, value in self.login_variables.items())
        for host, address in HOSTS.items():
            config = folder / f"sshd_config-{host}"
            config.write_text(_SSHD_CONFIG.format(folder=folder, at=address, variables=variables))
            start = ["sh", "-c", _START_SSHD, "sh", _SSHD, "-D", "-e", "-f", config]
            holder = subprocess.Popen(self.command(start, host), stderr=subprocess.PIPE, text=True)
            stack.enter_context(holder)
            stack.callback(holder.kill)
            if "listening" not in (answer := holder.stderr.readline()):
                raise unittest.SkipTest(f"sshd did not start: {answer}")
            self._ssh_servers += psutil.Process(holder.pid).children()

    def _await_link(self):
        deadline = time.monotonic() + 30
        while any(self._link(host)["operstate"] != "UP" for host in HOSTS):
            assert time.monotonic() < deadline, "the link did not come up"
            time.sleep(0.02)

    def _link(self, host):
        return json.loads(self._on(host, "ip -json -stats link show eth0"))[0]

    def _on(self, host, words):
        return subprocess.check_output(self.command(words.split(), host))


@contextlib.contextmanager
def two_hosts(rate=None, real_ssh=False):
    """Yields a Cluster, or raises unittest.SkipTest, which pytest takes for a skip."""
    for tool in ("unshare", "nsenter", "ip", "tc", *(_SSHD, "ssh") * real_ssh):
        if not shutil.which(tool):
            raise unittest.SkipTest(f"two hosts need the command {tool}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dpt-hosts-")))
        names = {"localhost": "127.0.0.1", **HOSTS}
        (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in names.items()))
        (folder / "ssh").write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -IS "{_SHELL}" "$0" "$@"\n'
        )
        (folder / "ssh").chmod(0o755)
        cluster = Cluster(folder)
        for host, address in HOSTS.items():
            cluster._boot(host, stack)
            (folder / address).symlink_to(host)
        cluster._connect()
        if real_ssh:
            cluster._use_openssh(stack)
        if rate:
            cluster.limit_rate(rate)
        yield cluster
