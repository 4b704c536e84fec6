"""The errors that a user can cause."""


class Error(Exception):
    """Bad input or usage. The message names the cause and what to do."""


class CheckError(Error):
    """A result differs from the original graph's."""


class GuardError(Error):
    """These inputs break an assumption that the cache rests on."""
