"""What `roving sweep` was asked to do. Options that do not combine are refused here."""

import dataclasses
import functools
import math

from roving._errors import UsageError, unknown
from roving._runs import sweep_record
from roving._sweeps import points
from roving._sweeps.points import Point, SearchSpace
from roving._sweeps.results import Ranking

_SCHEDULER_OF = {"grace": "asha", "step_key": "asha", "interval": "pbt"}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A sweep's command and its own options, under their names on the command line."""

    command: list[str]
    source: SearchSpace | list[Point]
    """What `--grid` or `--from` gives."""
    samples: int | None = None
    ranking: Ranking = dataclasses.field(default_factory=Ranking)
    search: str | None = None
    scheduler: str | None = None
    grace: float | None = None
    step_key: str | None = None
    interval: float | None = None
    parallel: int | None = None

    def __post_init__(self) -> None:
        if not self.command:
            raise UsageError("Give a command, as in `-- python train.py --seed {seed}`.")
        if self.search not in (None, "tpe"):
            raise unknown("--search", self.search or "", ["tpe"])
        if self.scheduler not in (None, "asha", "pbt"):
            raise unknown("--scheduler", self.scheduler or "", ["asha", "pbt"])
        if self.ranking.lowest and not self.ranking.metric:
            raise UsageError("--lowest needs a --metric to rank by.")
        if self.is_adaptive and not self.ranking.metric:
            option = f"--search {self.search}" if self.search else f"--scheduler {self.scheduler}"
            raise UsageError(
                f"{option} needs a --metric to judge by, such as a training's return_mean."
            )
        for key, scheduler in _SCHEDULER_OF.items():
            option, value = f"--{key.replace('_', '-')}", getattr(self, key)
            if value is not None and self.scheduler != scheduler:
                raise UsageError(f"{option} has a meaning only with --scheduler {scheduler}.")
            if isinstance(value, int | float) and not 0 < value < math.inf:
                raise UsageError(f"{option} is {value:g}. Give a number of steps above 0.")
        if self.search and not (isinstance(self.source, dict) and self.samples):
            raise UsageError(
                "--search tpe chooses the points itself. Give each parameter's values, as with "
                "--grid 'lr=loguniform(1e-5,1e-2)', and how many points to try with --samples N."
            )
        if self.scheduler == "pbt" and self.search:
            raise UsageError("--scheduler pbt makes points by changing good ones. Drop --search.")
        if self.scheduler == "pbt" and self.ranking.over:
            raise UsageError("The copies of --scheduler pbt repeat no setting. Drop --over.")

    @property
    def is_adaptive(self) -> bool:
        """Whether it acts on its runs' results, so that an engine's queue cannot see it through."""
        return bool(self.search or self.scheduler)

    @functools.cached_property
    def points(self) -> list[Point]:
        """The points that it has before any search."""
        return points.choose(self.source, self.samples, self.ranking.over)

    @property
    def search_options(self) -> dict[str, object]:
        """The options on which its choice of runs depends. Other values make another sweep."""
        if not self.is_adaptive:
            return {}
        options = {key: getattr(self, key) for key in ("search", "scheduler", *_SCHEDULER_OF)}
        if self.scheduler == "pbt":
            options["population"] = sweep_record.digest(self.points)
        return {key: value for key, value in (options | self.ranking._asdict()).items() if value}
