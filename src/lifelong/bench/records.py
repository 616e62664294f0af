"""The JSON files that a benchmark writes. Their keys are a file format, which reports and resumed runs read."""

from typing import Literal, NotRequired, TypedDict

from lifelong.analysis.continual import UncertaintyComparison
from lifelong.settings import Settings

RUN_FILE = "run.json"  # a `RunRecord`, in the directory of each run
RESULTS_FILE = "results.json"  # a list of `Result`
STUDIES_FILE = "studies.json"  # a list of `Study`, in the order of the results

type SweepPoint = dict[str, str]
type ScoreName = Literal["accuracy", "loss", "perplexity"]


class RunMetrics(TypedDict, total=False):
    accuracy: float
    loss: float
    perplexity: float
    first_task_rise: float  # the relative increase of the first task's perplexity
    bwt: float | None  # backward transfer; None for a single task
    ari: float  # the adjusted Rand index between groups and tasks
    retrieval: float  # the fraction of test rows routed to a group of their task
    without_task_names: float  # the score when the method must predict the task
    drift_rate: float
    seconds: float


class RouterResult(RunMetrics):
    router: str
    pool: int


class Environment(TypedDict):
    versions: dict[str, str]
    hardware: dict[str, str | int | None]


class DriftStudy(TypedDict):
    rate: float
    dimension: int
    explained: list[float]  # each principal component's fraction of the variance
    along: list[float]  # the variance over time along each component
    paths: list[list[list[float]]]  # (probe rows, snapshots, 2 components)


class TrainingStudy(TypedDict):
    """The training of one task."""

    losses: list[float]  # the mean of each epoch
    weights: NotRequired[list[list[float]]]  # of a linear regression: (snapshots, bias and weights)
    drift: NotRequired[DriftStudy]


class GroupUncertainty(UncertaintyComparison):
    group: int
    own: list[float]  # on probe rows of the group's tasks
    others: list[float]  # on probe rows of the other tasks


class KnowledgeStudy(TypedDict, total=False):
    """The knowledge base after the last task. It is empty for a method without expert groups."""

    minima: list[list[int]]  # the group index and task index of each minimum
    components: list[list[float]]  # the first two principal components of each performance vector
    uncertainty: list[GroupUncertainty]


class Study(TypedDict):
    """The diagnostics of a result's first seed."""

    training: dict[str, TrainingStudy]  # by task index
    knowledge: KnowledgeStudy


class RunPlan(TypedDict):
    """Everything that must be equal for a run to resume."""

    method: str
    backbone: str | None
    tune: str | None
    settings: Settings
    seed: int
    budget: str
    scenario: str
    pool: int
    sweep: SweepPoint
    benchmark: str
    rows: list[list[int]]  # the training and test row counts of each task
    data: str  # the digest of the rows


class RunRecord(RunMetrics, Environment):
    """One method, sweep point and seed."""

    plan: RunPlan
    matrix: list[list[float | None]]  # [t][i] is the score on task i after learning task t, or None if i > t
    training: dict[str, TrainingStudy]
    backbone: NotRequired[str | None]
    settings: NotRequired[Settings]
    pretrained: NotRequired[bool]
    routers: NotRequired[list[RouterResult]]
    knowledge: NotRequired[KnowledgeStudy]


class Result(RunMetrics, Environment):
    """One method and sweep point. The metrics, `matrix` and `routers` are means over the seeds."""

    method: str
    protocol: str
    budget: str
    seeds: int
    backbone: str | None
    pretrained: bool
    settings: Settings
    benchmark: str
    rows: list[list[int]]
    pool: int
    sweep: SweepPoint
    standard_error: dict[str, float | None]
    by_seed: dict[str, list[float]]
    matrix: list[list[float | None]]
    routers: NotRequired[list[RouterResult]]
