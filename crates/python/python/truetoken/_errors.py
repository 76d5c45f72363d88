"""The package's exceptions."""


class Error(Exception):
    """Any failure that truetoken reports."""

    __module__ = "truetoken"


class ModelError(Error):
    """The model's files cannot be fetched or read, or lack what the work needs."""

    __module__ = "truetoken"


class InputError(Error, ValueError):
    """An argument is malformed or too large, or the model's template rejects it."""

    __module__ = "truetoken"
