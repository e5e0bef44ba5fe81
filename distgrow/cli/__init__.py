"""The command line: parse, call, print."""

import io
import signal
import sys

from distgrow import process
from distgrow.cli.parser import parser
from distgrow.errors import UserError, WorkerError
from distgrow.messages import logger
from distgrow.storage.uris import redacted


def run(arguments: list[str] | None = None) -> int:
    """Run one command. Returns 0, or 2 for a user's mistake, 1 for a failed worker, 130 when interrupted."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        parsed = vars(parser().parse_args(arguments))
        command = parsed.pop("command")
        with logger.on_stderr():
            command(**parsed)
    except (UserError, OSError, WorkerError) as error:
        print(f"distgrow: {redacted(str(error), arguments)}", file=sys.stderr)
        return 1 if isinstance(error, WorkerError) else 2
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 130
    return 0


def main() -> None:
    process.owned = True
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale has no ±
    sys.exit(run())
