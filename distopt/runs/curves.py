"""Turns hundreds of reports a second into a few points for TensorBoard."""

import operator
import statistics

from distopt.report import Report

_FIRST_GENERATIONS = 100  # each of these gets a point
_BUDGET_SHARE = 1 / 200  # so that a short run has a full curve
_SECONDS = 0.25
_AGE_SHARE = 1 / 2000  # so that a long run's file stays small
_NAMED_ACTORS = 4

LAYOUT = {
    "Is the search alive?": {
        "Loss: best, median and worst agent": "loss/",
        "Validation loss": "validation/loss$",
        "Validation accuracy and metrics": "validation/(?!loss$)",
        "Share of moves that improve": r"moves/\w+_success",
        "Diversity and step size": "search/(diversity|step)",
    },
    "Moves and refiner": {
        "Moves tried a generation": r"moves/\w+_tried",
        "Loss before and after the refiner": "refiner/(before|after)",
        "Gain of each hand-over": "refiner/gain",
    },
    "Speed": {
        "Candidates a second": "speed/candidates_per_second",
        "Seconds a generation, by actor": "speed/actor_seconds/",
    },
}
"""Sections, their charts, and a pattern for the tags on each chart."""


class Curves:
    """Moves and times are averaged since the last point. The rest is the last generation's."""

    def __init__(self, evaluations: float, seconds: float, maximize: bool) -> None:
        self._sign = -1 if maximize else 1
        self._evaluations, self._seconds, self._progress = evaluations, seconds, 0.0
        self._reports: list[Report] = []

    def add(self, report: Report) -> bool:
        """Takes in a report, and says whether a point is due."""
        self._reports.append(report)
        return (
            report.generation <= _FIRST_GENERATIONS
            or bool(report.validation or report.handover)
            or report.progress - self._progress >= _BUDGET_SHARE
            or report.seconds - self._seconds >= max(_SECONDS, report.seconds * _AGE_SHARE)
        )

    def take(self) -> dict[str, float]:
        """The point, by tag, for the reports since the last one. Empty if there were none."""
        reports, self._reports = self._reports, []
        if not reports:
            return {}
        last = reports[-1]
        point = _levels(reports) | _moves(reports) | _actor_seconds(reports)
        point |= {f"validation/{name}": value for name, value in last.validation.items()}
        if turn := last.handover:
            point["refiner/before"], point["refiner/after"] = turn.before, turn.after
            point["refiner/gain"] = self._sign * (turn.before - turn.after)
            point["refiner/steps"] = turn.steps
        if last.seconds > self._seconds:
            scored = last.evaluations - self._evaluations
            point["speed/candidates_per_second"] = scored / (last.seconds - self._seconds)
        self._evaluations, self._seconds = last.evaluations, last.seconds
        self._progress = last.progress
        return point


def _levels(reports: list[Report]) -> dict[str, float]:
    """The latest value of each figure, since not every generation measures every one."""
    point = {f"search/{name}": value for each in reports for name, value in each.extra.items()}
    for tag in ("loss/best", "loss/median", "loss/worst", "search/diversity", "search/step"):
        values = map(operator.attrgetter(tag.partition("/")[2]), reversed(reports))
        if (value := next((each for each in values if each is not None), None)) is not None:
            point[tag] = value
    return point


def _moves(reports: list[Report]) -> dict[str, float]:
    point = {}
    for kind in ("exploration", "intensification"):
        moves = [getattr(each, kind) for each in reports]
        if tried := sum(each.tried for each in moves):
            point[f"moves/{kind}_tried"] = tried / len(reports)
            point[f"moves/{kind}_success"] = sum(each.improved for each in moves) / tried
    return point


def _actor_seconds(reports: list[Report]) -> dict[str, float]:
    count = len(reports[-1].actor_seconds)
    rows = [each.actor_seconds for each in reports if len(each.actor_seconds) == count]
    means = [sum(column) / len(rows) for column in zip(*rows, strict=True)]
    named = {str(index): mean for index, mean in enumerate(means)}
    if count > _NAMED_ACTORS:
        named = {"fastest": min(means), "median": statistics.median(means), "slowest": max(means)}
    return {f"speed/actor_seconds/{name}": mean for name, mean in named.items()}
