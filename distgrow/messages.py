"""Progress and warnings, on stderr, through the logger `distgrow`."""

import logging
import sys


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("distgrow")
logger.addHandler(_Stderr())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False
