"""The error that commands print as one message, without a traceback."""


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


def require_positive(section: str, **settings: float | None) -> None:
    """Refuse any of a config section's `settings` that is set and not above zero."""
    for name, value in settings.items():
        if value is not None and not 0 < value < float("inf"):
            raise UserError(f"{section}.{name} must be a number above 0, not {value}.")
