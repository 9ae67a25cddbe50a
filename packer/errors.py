"""The ways in which a run fails."""


class PackerError(Exception):
    """Bad data or a fault that the user can mend. The message gives the cause, then the way out."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(cause, way_out)

    def __str__(self) -> str:
        return "\n".join(filter(None, self.args))


class UsageError(PackerError, ValueError):
    """An argument that cannot be right, whatever the data."""


class InvalidRecord(Exception):
    """One record cannot be used. The chunk function adds its file and line."""

    def __init__(self, reason: str, detail: str, way_out: str = "Mend or remove the record") -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.way_out = way_out


def require_choice(flag: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{flag} is {value!r}; it must be one of {', '.join(choices)}.")


def require_at_least(minimum: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise UsageError(f"--{name.replace('_', '-')} is {value}; it must be at least {minimum}.")
