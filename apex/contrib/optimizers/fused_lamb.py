"""The older name of `apex.optimizers.FusedLAMB`."""

from apex import optimizers


class FusedLAMB(optimizers.FusedLAMB):
    """The core class, whose `use_nvlamb` is False unless it is given."""
