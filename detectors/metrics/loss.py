"""Follows one source's training loss: whether it has turned NaN or jumped, and stayed so."""

import math
from bisect import bisect
from collections.abc import Iterator
from functools import partial

import msgspec
import polars as pl

from gpusleuth.detectors.frames import spans_of
from gpusleuth.detectors.metrics import names
from gpusleuth.detectors.metrics.points import (
    LOWER,
    Found,
    Notes,
    cited,
    holding,
    kept,
    of_whole_source,
    step_of,
)
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import Finding, Role

_SMOOTHING = 0.15
_SETTLED_AFTER, _NOISE_POINTS = 8, 24
# A spike is all of these above the best smoothed loss: a share of it, its noise, and an amount.
_SPIKE_SHARE, _SPIKE_NOISES, _SPIKE_AMOUNT = 0.3, 6, 0.25
# A loss scaler may skip some twenty steps in a row while it finds its scale.
_MOST_SKIPPED_STEPS = 40
_UNSCALED_POINTS = 3
_LASTING_STEPS = 100
_RECENT_POINTS = 20

_Place = tuple[float | None, int | None]


class _Trouble(msgspec.Struct):
    began: Finding
    points: int = 0
    nans: int = 0  # points at which the loss itself was lost, not only the gradient
    unscaled: int = 0  # points at which only the gradient was, with no loss scale left to lower
    peak: float = 0
    epoch: float | None = None


class _Curve(msgspec.Struct):
    has_plain_name: bool = False
    count: int = 0
    level: float = 0
    last: float = 0
    change: float = 0
    noise: float = 0
    best: float = math.inf
    limit: float = math.inf
    place: _Place = (None, None)
    checkpoint: Finding | None = None
    nan: _Trouble | None = None
    spike: _Trouble | None = None
    said: dict[str, str] = {}

    def start_again(self) -> None:
        self.count, self.best, self.limit, self.spike = 0, math.inf, math.inf, None


class _Lines:
    """What every run's lines say of the loss, worked out together."""

    def __init__(self, points: pl.DataFrame, curves: list[_Curve]) -> None:
        self.points = points = points.with_row_index()
        self.saves = points.filter(holding(points, names.CHECKPOINT))
        self.save_indices = self.saves["index"].to_list()
        loss, has = pl.col("loss"), partial(holding, points)
        steps = (
            points.select("index", "run", "lower", "rare", "bar")
            .filter(~has(names.NOT_TRAINING) | has(names.SAYS_TRAINING))
            .with_columns(loss=LOWER.str.extract(names.LOSS).cast(pl.Float64, strict=False))
            .with_columns(skipped=loss.is_null() & has(names.SKIPPED))
            .with_columns(plain=loss.is_not_null() | pl.col("skipped"))
            .with_columns(bad_gradient=has(names.BROKEN_GRADIENT))
        )
        bad_gradient, plain = pl.col("bad_gradient"), pl.col("plain")
        is_other = has_norm = unscaled = pl.lit(False)
        if not all(curve.has_plain_name for curve in curves):
            without_scale = (
                pl.when(~plain).then(LOWER).str.replace_all("loss_scale", "scale", literal=True)
            )
            other = without_scale.str.extract(names.ANY_LOSS).cast(pl.Float64, strict=False)
            steps = steps.with_columns(loss.fill_null(other))
            is_other = ~plain & loss.is_not_null() & ~has(names.ANY_EVALUATION)
        # Only then are steps that give a gradient norm and no loss worth the search.
        is_odd = bad_gradient | pl.col("skipped") | ~loss.is_finite() | (loss == 0)
        if any(curve.nan for curve in curves) or steps.select(is_odd.any()).item():
            has_norm = ~plain & LOWER.str.contains(names.GRAD_NORM) & LOWER.str.contains(names.STEP)
            unscaled = bad_gradient & has(names.UNSCALED)
        self.steps = steps = (
            steps.with_columns(is_other=is_other, has_norm=has_norm)
            .filter(plain | pl.col("is_other") | pl.col("has_norm"))
            .with_columns(
                broken=pl.col("skipped") | bad_gradient,
                unscaled=unscaled,
                steady=plain & ~has(names.REINFORCEMENT),
            )
        )
        self.step_spans = spans_of(steps["run"])
        columns = ("loss", "broken", "steady", "plain", "is_other", "has_norm")
        self.readings = steps.select(columns).rows()
        self._texts = steps["lower"], steps["bar"]

    def place(self, step: int) -> _Place:
        return _place({"lower": self._texts[0][step], "bar": self._texts[1][step]})


def _place(point: Row) -> _Place:
    return names.epoch_in(point["lower"]), step_of(point)


def _went_back(before: _Place, now: _Place) -> bool:
    """Whether another run has begun. Some programs count steps within each epoch."""
    for earlier, later in zip(before, now, strict=True):
        if earlier is not None and later is not None and earlier != later:
            return later < earlier
    return False


class _Follower:
    """Of one run. An `index` is one of the steps', and `span` holds the run's among the points."""

    def __init__(self, lines: _Lines, span: range, curve: _Curve) -> None:
        self._lines, self._span, self._curve = lines, span, curve
        self._last: int | None = None

    def _readings(self, indices: range) -> Iterator[tuple[int, float | None, bool, bool]]:
        """The training's steps. Losses of other names count until one of a plain name is seen."""
        curve = self._curve
        for index in indices:
            loss, broken, steady, plain, is_other, has_norm = self._lines.readings[index]
            if plain:
                curve.has_plain_name = True
            elif curve.has_plain_name or not is_other:
                if not (has_norm and (broken or curve.nan)):
                    continue
                loss = None
            yield index, loss, broken, steady
            self._last = index

    def follow(self, indices: range) -> None:
        curve = self._curve
        for index, loss, broken, steady in self._readings(indices):
            if broken or loss is None or not 0 < loss < math.inf:
                self._odd(index, loss, broken)
                continue
            curve.nan = None
            # Each rank, and each redrawing of a bar, may print the same value again.
            if not steady or (loss == curve.last and curve.limit < math.inf and not curve.spike):
                continue
            if loss > curve.limit or curve.spike:
                self._high(index, loss)
            count = curve.count = curve.count + 1
            if count == 1:
                curve.level = curve.last = loss
            change, curve.last = loss - curve.last, loss
            curve.level += _SMOOTHING * (loss - curve.level)
            # How much the slope changes, so that a steady rise or fall is no noise.
            if count > 2:
                weight = 1 / (count - 2) if count < _NOISE_POINTS else 1 / _NOISE_POINTS
                curve.noise += weight * (abs(change - curve.change) / 2 - curve.noise)
            curve.change = change
            if curve.level < curve.best and curve.count >= _SETTLED_AFTER:
                best = curve.best = curve.level
                margin = max(_SPIKE_SHARE * best, _SPIKE_NOISES * curve.noise, _SPIKE_AMOUNT)
                curve.limit = best + margin
        if self._last is not None:
            curve.place = self._lines.place(self._last)
        curve.checkpoint = self._saved_before(self._span.stop)

    def _odd(self, index: int, loss: float | None, broken: bool) -> None:
        curve = self._curve
        # Transformers leaves NaNs out of its mean, and so prints 0.0.
        lost = loss is not None and (not math.isfinite(loss) or (loss == 0 and broken))
        if lost or broken or (loss == 0 and curve.count and curve.level > _SPIKE_AMOUNT):
            curve.nan = curve.nan or self._trouble(index, "loss_nan")
            curve.nan.points += 1
            curve.nan.nans += lost
            curve.nan.unscaled += not lost and self._lines.steps["unscaled"][index]
        elif loss is None:  # a finite norm, which says nothing of a loss on another line
            curve.nan = curve.nan if curve.nan and curve.nan.nans else None
        elif loss != -1:  # what pipeline stages print that have no loss
            curve.nan = None

    def _high(self, index: int, loss: float) -> None:
        curve = self._curve
        if loss < (curve.best + curve.limit) / 2:
            curve.spike = None
            return
        if not curve.spike or loss > (1 + _SPIKE_SHARE) * curve.level:
            before = curve.place if self._last is None else self._lines.place(self._last)
            if _went_back(before, self._lines.place(index)):
                curve.start_again()
                return
        if not curve.spike:
            curve.spike = self._trouble(index, "loss_spike")
            curve.spike.began.details["before"] = curve.best
        curve.spike.points += 1
        curve.spike.peak = max(curve.spike.peak, loss)

    def _trouble(self, index: int, kind: str) -> _Trouble:
        point = self._lines.points.row(self._lines.steps["index"][index], named=True)
        began = of_whole_source(cited(point, kind, Role.CLUE))
        began.details = {"step": step_of(point)}
        if saved := self._saved_before(point["index"]):
            began.details |= {"checkpoint": saved.text, "checkpoint_line": saved.line}
        return _Trouble(began, epoch=_place(point)[0])

    def _saved_before(self, point: int) -> Finding | None:
        saves = self._lines.save_indices
        earlier = bisect(saves, min(point, self._span.stop - 1))
        if not earlier or saves[earlier - 1] < self._span.start:
            return self._curve.checkpoint
        return cited(self._lines.saves.row(earlier - 1, named=True), "checkpoint", Role.CONTEXT)


def _steps_since(trouble: _Trouble, curve: _Curve) -> int | None:
    first, last = trouble.began.details["step"], curve.place[1]
    if first == last and trouble.epoch != curve.place[0]:  # counted within each epoch
        return None
    return last - first if isinstance(first, int) and last is not None and last >= first else None


def _nan_state(trouble: _Trouble, curve: _Curve) -> Row | None:
    steps = _steps_since(trouble, curve)
    if trouble.nans:
        lasting = trouble.nans >= (3 if steps is None else 2) and steps != 0
    elif steps != 0 and (
        (trouble.unscaled >= _UNSCALED_POINTS and (steps or math.inf) >= _UNSCALED_POINTS - 1)
        or (trouble.points >= 5 and (steps or trouble.points) >= _MOST_SKIPPED_STEPS)
    ):
        lasting = True
    else:
        return None
    recent = trouble.points <= _RECENT_POINTS
    return {"lasting": lasting, "recent": recent, "in_loss": trouble.nans > 0}


def _spike_state(trouble: _Trouble, curve: _Curve) -> Row | None:
    steps = _steps_since(trouble, curve)
    if steps is None:
        long = trouble.points >= 10
    else:
        long = trouble.points >= 4 and steps >= (_LASTING_STEPS if trouble.points < 30 else 29)
    return {"lasting": True, "peak": trouble.peak} if long and curve.level > curve.limit else None


def scan(points: pl.DataFrame, notes: Notes) -> Found:
    curves = [kept(own, "loss", _Curve) for own in notes]
    lines = _Lines(points, curves)
    for run, span in spans_of(points["run"]).items():
        curve = curves[run]
        if lines.save_indices or run in lines.step_spans:
            _Follower(lines, span, curve).follow(lines.step_spans.get(run, range(0)))
        if curve.nan or curve.spike or curve.said:
            yield from ((run, found) for found in _news(curve, points.row(span[-1], named=True)))


def _news(curve: _Curve, last_point: Row) -> Iterator[Finding]:
    """A finding whenever trouble begins, changes or ends."""
    troubles = (("loss_nan", curve.nan, _nan_state), ("loss_spike", curve.spike, _spike_state))
    for kind, trouble, state_of in troubles:
        if trouble and (state := state_of(trouble, curve)):
            details = trouble.began.details | state | {"as_of": curve.count}
            news = repr((trouble.began.position, state))
            if curve.said.get(kind) != news:
                curve.said[kind] = news
                yield msgspec.structs.replace(trouble.began, details=details)
        elif curve.said.pop(kind, None):
            ended = of_whole_source(cited(last_point, kind, Role.CONTEXT))
            yield msgspec.structs.replace(ended, details={"as_of": curve.count})
