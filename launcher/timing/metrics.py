"""What a job recorded of itself, such as its loss."""

import itertools

from launcher.records.events import Steps
from launcher.timing.model import MetricRow, Points
from launcher.timing.series import Point, Thinned, is_number

_MOST_MARKS = 50


class Metric:
    def __init__(self) -> None:
        self.series = Thinned()
        self.last: Point | None = None
        self.non_finite: list[Point] = []  # where each stretch of NaN or infinity begins
        self.has_steps = True  # not in runs that were stored without them
        self.is_cut = False  # by a restart

    def add(self, point: Point) -> None:
        if self.last and self.is_cut:
            self.series.cut(self.last._replace(value=None))
        if not is_number(point.value):
            point = point._replace(value=None)
            is_new = self.is_cut or not self.last or self.last.value is not None
            if is_new and len(self.non_finite) < _MOST_MARKS:
                self.non_finite.append(point)
        self.series.add(point)
        self.last, self.is_cut = point, False

    def step_of(self, point: Point) -> int | None:
        return point.step if self.has_steps else None


class MetricBook(dict[str, Metric]):
    def add(self, event: Steps, elapsed_s: float, suffix: str) -> None:
        for name, points in event.metrics.items():
            metric = self.setdefault(name + suffix, Metric())
            metric.has_steps &= name in event.metric_steps
            steps = event.metric_steps.get(name, itertools.repeat(0))
            for (before_s, value), step in zip(points, steps, strict=False):
                metric.add(Point(round(elapsed_s - before_s, 3), step, value))

    def restart(self) -> None:
        for metric in self.values():
            metric.is_cut = True

    def rows(self) -> list[MetricRow]:
        return [
            MetricRow(name, metric.last.value, metric.step_of(metric.last))
            for name, metric in self.items()
            if metric.last
        ]

    def by_second(self) -> dict[str, Points]:
        return {name: metric.series.by_time() for name, metric in self.items()}

    def by_step(self) -> dict[str, Points]:
        return {
            name: [(point.step, point.value) for point in metric.series.points()]
            for name, metric in self.items()
            if metric.has_steps
        }

    def not_a_number(self) -> dict[str, list[tuple[float, int | None]]]:
        return {
            name: [(point.when, metric.step_of(point)) for point in metric.non_finite]
            for name, metric in self.items()
            if metric.non_finite
        }
