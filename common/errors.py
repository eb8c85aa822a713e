"""Errors that are shown to a person as one line, with no traceback."""


class UserError(Exception):
    """Something that the user can mend. The message names the cause and the fix."""


class NewerFormat(UserError):
    """Stored data comes from a later release, so it must be left as it is."""

    def __init__(self, where: str, found: object, known: int) -> None:
        super().__init__(
            f"{where} has format {found}, but this microgpu reads format {known}; "
            "it was left untouched: run the newer release that wrote it"
        )
