"""The signal that a figure failed a check, and is to be left out."""

#: The one cause that passes by itself, so that even a callback that the fit depends on can wait.
UNSAVED = (
    "One measurement is left out: the step was first seen there to change large frozen tensors, whose earlier values "
    "had not been kept. From now on they are."
)


class Withheld(Exception):
    """Its message gives the cause, what is lost and a remedy. Whoever catches it says that once, and goes on.

    Attributes:
        failure: whether the cause is an error, and not a property of the setup.
    """

    def __init__(self, message: str, failure: bool = False) -> None:
        super().__init__(message)
        self.failure = failure
