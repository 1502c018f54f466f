"""The signal that a figure failed a check, and is to be left out."""


class Withheld(Exception):
    """Its message gives the cause, what is lost and a remedy. Whoever catches it says that once, and goes on.

    Attributes:
        failure: whether the cause is an error, and not a property of the setup.
    """

    def __init__(self, message: str, failure: bool = False) -> None:
        super().__init__(message)
        self.failure = failure
