"""Every command on a default model, as CLI arguments, as a Python call and, if it has a route, as an HTTP request.

They run in order on one model, in a directory with the files that command_timing.py writes.
"""

from collections.abc import Callable
from typing import NamedTuple

from lifelong import Learner
from lifelong.export import export_model
from lifelong.report import report_on


class Request(NamedTuple):
    route: str
    body: dict[str, object] | None = None  # None for a GET request
    data_file: str | None = None  # its rows are added to the body


class Command(NamedTuple):
    arguments: str
    call: Callable[[Learner], object]
    request: Request | None = None


COMMANDS = {
    "predict, one row": Command(
        "predict model one.parquet", lambda model: model.predict("one.parquet"), Request("/predict", {}, "one.parquet")
    ),
    "predict": Command(
        "predict model new.parquet", lambda model: model.predict("new.parquet"), Request("/predict", {}, "new.parquet")
    ),
    "evaluate": Command("evaluate model new.parquet", lambda model: model.evaluate("new.parquet")),
    "discover": Command("discover model inputs.parquet", lambda model: model.discover("inputs.parquet")),
    "select": Command("select model inputs.parquet --count 5", lambda model: model.select("inputs.parquet", 5)),
    "audit": Command("audit model first.parquet", lambda model: model.audit("first.parquet")),
    "explain": Command("explain model tenth.parquet", lambda model: model.explain("tenth.parquet")),
    "embed": Command("embed model inputs.parquet --output x.npy", lambda model: model.embed("inputs.parquet")),
    "report": Command(
        "report model --data new.parquet --output report.html",
        lambda model: report_on(model, "new.parquet").save("report.html"),
    ),
    "learn, one row": Command(
        "learn model one.parquet", lambda model: model.learn("one.parquet"), Request("/learn", {}, "one.parquet")
    ),
    "learn": Command(
        "learn model new.parquet", lambda model: model.learn("new.parquet"), Request("/learn", {}, "new.parquet")
    ),
    "info": Command("info model", lambda model: model.info(), Request("/info")),
    "history": Command("history model", lambda model: model.get_history(), Request("/history")),
    "diff": Command(
        "diff model --data new.parquet", lambda model: model.diff("new.parquet"), Request("/diff", {}, "new.parquet")
    ),
    "export, ONNX": Command("export model --output model.onnx", lambda model: export_model(model, "model.onnx")),
    "export, inference-only": Command(
        "export model --inference-only --output export",
        lambda model: export_model(model, "export", inference_only=True),
    ),
    "undo": Command("undo model", lambda model: model.undo(), Request("/undo", {})),
    "rollback": Command("rollback model 1", lambda model: model.rollback(1), Request("/rollback", {"version": 1})),
    "merge": Command("merge model other --output merged", lambda model: model.merge(Learner.load("other"))),
    "rename": Command(
        "rename model first renamed",
        lambda model: model.rename("first", "renamed"),
        Request("/rename", {"old": "first", "new": "renamed"}),
    ),
    "split": Command(
        "split model renamed split.parquet",
        lambda model: model.split("renamed", "split.parquet"),
        Request("/split", {"parent": "renamed"}, "split.parquet"),
    ),
    "forget, a label": Command(
        "forget model left", lambda model: model.forget("left"), Request("/forget", {"labels": ["left"]})
    ),
    "forget, rows": Command(
        "forget model --data tenth.parquet",
        lambda model: model.forget_data("tenth.parquet"),
        Request("/forget", {}, "tenth.parquet"),
    ),
}
