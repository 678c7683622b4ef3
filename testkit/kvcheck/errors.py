"""Errors that are the user's to fix. The command line prints them and exits with status 2."""


class UsageError(Exception):
    """Bad input, or a set-up that cannot run."""


class CaseError(UsageError, ValueError):
    """A case is not valid."""


class Unsupported(UsageError):
    """A target cannot run this model or these options. A search skips the case and says why."""
