from dataclasses import dataclass

from lifelong.methods.trained import Trained


@dataclass(kw_only=True, eq=False)
class FineTune(Trained):
    """Train on the new rows only. The lower-bound baseline, which forgets nearly everything without task names."""

    tags = Trained.tags.replace(supports_generation=True, supports_cuda_graph=True)
