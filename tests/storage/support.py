from lifelong.core.history import History
from lifelong.storage.directory import ModelDirectory
from lifelong.storage.state_file import StateFile


def write_state(output_directory, state, summary):
    """Save any `state` as the only version of a model, in one file with valid checksums."""
    directory = ModelDirectory(output_directory)
    with directory.lock():
        files = {"0/model": StateFile("model", state).write_to(directory.path)}
        directory.write_manifest(summary, [History.create().current.info], files)
