"""What the two FP16_Optimizer classes share."""

from collections.abc import Sequence
from typing import Any


class OptimizerWrapper:
    """Shows the state and groups of the optimizer inside."""

    optimizer: Any

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups


def checked_lists(saved: Any, key: str) -> Sequence[Sequence[Any]]:
    """A checkpoint's masters."""
    if not (isinstance(saved, Sequence) and all(isinstance(group, Sequence) for group in saved)):
        raise ValueError(f"FP16_Optimizer: the checkpoint's {key} is no list for each group; pass it as it was saved")
    return saved
