"""The error that commands print as one message, without a traceback."""


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        # torchdata raises a thread's error anew, with its traceback before the message. Leave that off.
        super().__init__(message.rpartition(f"\n{__name__}.UserError: ")[2].removesuffix("\n"))


def require_positive(section: str, **settings: float | None) -> None:
    """Refuse any of a config section's `settings` that is set and not above zero."""
    for name, value in settings.items():
        if value is not None and not 0 < value < float("inf"):
            raise UserError(f"{section}.{name} must be a number above 0, not {value}.")
