"""The signal that a figure failed a check, and is to be left out."""


class Withheld(Exception):
    """Its message gives the cause, what is lost and a remedy. Whoever catches it says that once, and goes on.

    Attributes:
        failure: whether the cause is an error, and not a property of the setup.
        passing: whether the cause passes by itself, so that even a callback that the fit depends on can wait.
    """

    def __init__(self, message: str, failure: bool = False, passing: bool = False) -> None:
        super().__init__(message)
        self.failure, self.passing = failure, passing
