"""The errors that reach a user as one message, with no traceback."""


class UserError(Exception):
    """Something the user can put right: a missing file, an unknown setting, a loss that diverged."""


class Damaged(UserError):
    """A stored file is missing, cut short or changed."""


class Diverged(UserError):
    """The loss or a weight is no longer finite. All workers raise it at the same step."""


class WorkerError(RuntimeError):
    """A worker or the cluster failed. The message says where the log is."""


class Stalled(RuntimeError):
    """A worker waited too long for another."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on request, and the run can be resumed."""
