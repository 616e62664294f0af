"""A progress bar for `snapshot_download` that appears only while files are transferred."""

from typing import Any

from huggingface_hub.utils import tqdm


class DownloadProgressBar(tqdm):
    """Hide the file counter, which also counts cached files, and hide each byte counter until it has a total.

    The hub client itself disables the byte counters when standard error is not a terminal.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("unit") != "B":
            kwargs["disable"] = True
        super().__init__(*args, **kwargs | {"leave": False})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        return bool(self.total and super().display(msg, pos))
