"""Tools for training at large batch sizes. As upstream, the LARC class is `apex.parallel.LARC.LARC`."""

from apex.parallel import LARC

__all__ = ["LARC"]
