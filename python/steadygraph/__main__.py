"""The `steadygraph` command."""

import signal
import sys

from steadygraph import _native


def main() -> int:
    # Python's handler only sets a flag, which nothing would look at until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python ignores it, and the programs that `watch` starts would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return _native.command(["steadygraph", *sys.argv[1:]], [sys.executable, *sys.orig_argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
