"""Modules whose parameters carry attributes that say how they are parallelised."""

from typing import Any

from torch import nn

from apex import _torch


class TaggedModule(nn.Module):
    """Puts the attributes back where torch makes new parameters: `deepcopy`, `to_empty`, loading with `assign`."""

    def _parameter_tags(self) -> dict[str, dict[str, Any]]:
        """The attributes, by parameter name."""
        raise NotImplementedError

    def _tag_parameters(self) -> None:
        for name, tags in self._parameter_tags().items():
            if (parameter := _torch.own_parameters(self).get(name)) is not None:
                for tag, value in tags.items():
                    vars(parameter).setdefault(tag, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._tag_parameters()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._tag_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._tag_parameters()
