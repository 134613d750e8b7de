"""The exit codes, and the errors that only the command line raises."""

import enum

from gpujobs import Error


class ExitCode(enum.IntEnum):
    OK = 0
    WRONG = 1
    USAGE = 2
    JOB = 3
    SERVICE = 4
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class Usage(Error):
    """The command line is wrong"""


class BadFile(Error):
    """A file cannot be read or written"""


class Interrupted(Error):
    """The command was interrupted"""


def exit_for(error: Error) -> ExitCode:
    if isinstance(error, Interrupted):
        return ExitCode.INTERRUPTED
    if isinstance(error, Usage | BadFile):
        return ExitCode.USAGE
    return ExitCode.SERVICE if error.status in (0, 401, 403, 408, 429, 503, 507) else ExitCode.JOB
