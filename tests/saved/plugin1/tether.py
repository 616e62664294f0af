from dataclasses import dataclass

from lifelong.methods.trained import Trained
from lifelong.settings import setting
from lifelong.storage.state import frozen, saved


@dataclass(kw_only=True, eq=False)
class Tether(Trained):
    """Pull every weight towards where the last task left it."""

    pull: float = setting(0.1, "Strength of the pull")
    anchor: list = saved(list)

    def adjust_gradient(self, gradient):
        if self.anchor:
            gradient += self.pull * (self.weights.values - self.weights.join(self.anchor))

    def after_task(self):
        self.anchor = frozen(self.weights.parameters)
