"""The `undo` command."""

from lifelong.cli import options
from lifelong.cli.console import print_edit_summary, print_message
from lifelong.storage.manifest import describe_change


def undo_update(model_path: options.ModelPath) -> None:
    """Revert the last learn, split or rollback. Repeat it to revert earlier ones."""
    with options.edit_learner(model_path) as learner:
        versions = learner.get_history()
        learner.undo()
    number = versions[-1]["undo_version"] or 0
    reverted, *later = (version for version in versions if version["version"] > number)
    summary = f"Reverted version {reverted['version']} ({describe_change(reverted['change'])})."
    print_edit_summary(summary, model_path, learner.info())
    if reverted["change"]["action"] != "rollback" and any(version["change"]["action"] == "rename" for version in later):
        print_message("Renamed labels keep their names. To revert a rename, use history and rollback.")
