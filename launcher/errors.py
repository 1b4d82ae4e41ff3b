"""The errors that reach a user as a message and an exit code, never as a traceback."""

BAD_INPUT = 2
CLUSTER_FAILED = 69


class LaunchError(Exception):
    """The cluster could not be started or was lost. The message names the cause and the fix."""

    exit_code = CLUSTER_FAILED


class InputError(LaunchError):
    """A bad spec, argument or path; nothing was started."""

    exit_code = BAD_INPUT
