"""Progress and warnings: through the logger `distgrow` if a program listens to it, or else on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Messages(logging.LoggerAdapter):
    """It adds no handler and sets no level, since the process may be someone else's."""

    _to_stderr = False

    @contextmanager
    def on_stderr(self) -> Iterator[None]:
        """For the command line, whoever listens."""
        self._to_stderr = True
        try:
            yield
        finally:
            self._to_stderr = False

    def isEnabledFor(self, level: int) -> bool:
        inherited = self.logger.getEffectiveLevel()
        # Logging's own default would hide the progress, and nobody has chosen that.
        least = logging.INFO if inherited == logging.WARNING and not self.logger.level else inherited
        return level >= least and level > self.logger.manager.disable and not self.logger.disabled

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        if not self.isEnabledFor(level):
            return
        handled = self.logger.handlers or (self.logger.hasHandlers() and self.logger.isEnabledFor(level))
        if handled and not self._to_stderr:
            self.logger.handle(self.logger.makeRecord(self.name, level, "", 0, msg, args, None))
        else:
            print(str(msg) % args if args else msg, file=sys.stderr, flush=True)


logger = _Messages(logging.getLogger("distgrow"))
