"""The entry point of dpt-launch."""

import signal
from typing import NoReturn


def main() -> NoReturn:
    # Python drops a KeyboardInterrupt that falls in an import's clean-up, and the job would start.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from .cli import main as command_line

    signal.signal(signal.SIGINT, handler)
    command_line.main()
