"""The errors that users see. Each message names the cause and the remedy."""


class Cbct2ctError(Exception):
    """The work could not be finished, for a reason that the message gives."""

    exit_status = 1


class InputError(Cbct2ctError):
    """The call or its input is wrong."""

    exit_status = 2


class LimitError(InputError):
    """The input is larger than the stated limit."""


class AmbiguityError(InputError):
    """Several inputs could be meant. The message has a table of them."""


def user_error(error: BaseException | None) -> Cbct2ctError | None:
    """The error to show a user, dug out of the RuntimeErrors that MONAI wraps round it; None for a bug."""
    while error is not None:
        if isinstance(error, Cbct2ctError):
            return error
        if isinstance(error, OSError) and error.strerror:
            place = f" ({error.filename})" if error.filename else ""
            return Cbct2ctError(f"{error.strerror}{place}. Check the path, its permissions and the free disk space.")
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # Torch's, not imported here.
            return Cbct2ctError("The memory ran out. Lower batch_size, or use the compact preset or a larger machine.")
        error = error.__cause__
    return None


def explained(error: BaseException) -> Cbct2ctError:
    """A fresh error for any cause, without the traceback that would keep a case's volumes in memory."""
    if known := user_error(error):
        return type(known)(str(known))
    while error.__cause__:
        error = error.__cause__
    return Cbct2ctError(
        f"Unexpected {type(error).__name__}: {error}. Please report this bug, with what --verbose prints."
    )
