"""Stands in for ssh and its server on the hosts of two_hosts.py.

As with the real ones, a command goes through a shell, starts in the home folder with a login's
environment, and gets no signal when the client dies.
"""

import contextlib
import getopt
import os
import select
import signal
import socket
import subprocess
import sys


def serve(address):
    """Runs as a host's first process, until its input ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # orphans come here, and need no reaping
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                with contextlib.suppress(ConnectionError, ValueError):  # the client has gone
                    _log_in(client)
                os._exit(0)


def _log_in(client):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    text, (stdin, stdout, stderr), _, _ = socket.recv_fds(client, 2**17, 3)
    status = subprocess.call(
        [b"sh", b"-c", text],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        cwd=os.environ["HOME"],
        start_new_session=True,
    )
    client.send(b"%d" % status)


def call(ssh, *arguments):
    host, *words = getopt.getopt(arguments, "46AaCfgKkNnqTtvXxYyF:i:l:o:p:")[1]
    server = socket.socket(socket.AF_UNIX)
    if server.connect_ex(os.path.join(os.path.dirname(ssh), host)):
        print(f"ssh: connect to host {host} port 22: No route to host", file=sys.stderr)
        return 255
    socket.send_fds(server, [os.fsencode(" ".join(words))], [0, 1, 2])
    status = int(server.recv(16) or -1)
    return status if status >= 0 else 255


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1] == "--serve" else call(*sys.argv[1:]))
