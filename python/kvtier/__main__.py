"""The kvtier command, on PATH and as `python -m kvtier`."""

import os
import signal
import sys
from typing import NoReturn

from kvtier._command import EXECUTABLE


def main() -> NoReturn:
    """Becomes the real program, which so gets this process's id, signals and streams."""
    # Python ignores these, and exec would pass that on.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(EXECUTABLE, [str(EXECUTABLE), *sys.argv[1:]])
    except OSError as error:
        print(f"kvtier: cannot run {EXECUTABLE}: {error.strerror}", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    main()
