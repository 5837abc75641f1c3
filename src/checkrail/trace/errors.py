"""The base of every error that blames a user's file or option."""


class InputError(ValueError):
    """Bad input. The message names the file and the place; commands print it and exit 2."""
