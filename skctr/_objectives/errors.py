"""An error that refers to one row of the labels or the sample weights."""


class RowError(ValueError):
    """Takes the message before the row index, the row index, and the message after it."""

    def __str__(self) -> str:
        return "{} in row {}{}".format(*self.args)

    @property
    def row_index(self) -> int:
        return self.args[1]

    def with_row_index(self, row_index: int) -> RowError:
        return RowError(self.args[0], row_index, self.args[2])
