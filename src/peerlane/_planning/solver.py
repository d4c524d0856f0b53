"""A linear program that grows column by column, and is solved again from where it was."""

import math
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from peerlane._errors import TopologyError

_Row = TypeVar("_Row", bound=Hashable)
_PRIMAL_SIMPLEX = 4


class Program(Generic[_Row]):
    """Maximizes the worth of its columns, none negative, with each row inside its range."""

    def __init__(self, rows: Mapping[_Row, tuple[float, float]]) -> None:
        import highspy  # many machines are planned without it

        self._highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        self._optimal = highspy.HighsModelStatus.kOptimal
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("presolve", "off")
        highs.setOptionValue("threads", 1)  # a pool of threads would not survive a fork
        highs.setOptionValue("simplex_strategy", _PRIMAL_SIMPLEX)  # a new column stays feasible
        self._rows = {row: number for number, row in enumerate(rows)}
        for lower, upper in rows.values():
            highs.addRow(lower, upper, 0, [], [])

    def add(self, worth: float, entries: Mapping[_Row, float]) -> int:
        """Returns the number of the new column."""
        rows = [self._rows[row] for row in entries]
        self._highs.addCol(-worth, 0, math.inf, len(rows), rows, list(entries.values()))
        return self._highs.getNumCol() - 1

    def allow(self, column: int, allowed: bool) -> None:
        self._highs.changeColBounds(column, 0, math.inf if allowed else 0)

    def solve(self) -> tuple[list[float], dict[_Row, float]]:
        """The value of each column, and what more room in each row would be worth."""
        highs = self._highs
        highs.run()
        if highs.getModelStatus() != self._optimal:
            # HiGHS refuses one thread where the program has already given it more.
            highs.setOptionValue("threads", 0)
            highs.clearSolver()
            highs.run()
        if (status := highs.getModelStatus()) != self._optimal:
            cause = highs.modelStatusToString(status)
            raise TopologyError(f"the solver failed ({cause}): check the rates of the links")
        solution = highs.getSolution()
        prices = {row: -dual for row, dual in zip(self._rows, solution.row_dual, strict=True)}
        return list(solution.col_value), prices
