"""The logger "apex", which writes to stderr and marks each line with the process's ranks."""

import logging

from apex.transformer import parallel_state


class _RankFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.rank_info = parallel_state.get_rank_info()
        return super().format(record)


_handler = logging.StreamHandler()
_handler.setFormatter(_RankFormatter("%(asctime)s %(levelname)s %(name)s, ranks %(rank_info)s: %(message)s"))
_logger = logging.getLogger("apex")
_logger.addHandler(_handler)
_logger.propagate = False


def get_transformer_logger(name: str) -> logging.Logger:
    """The logger of the package that holds the module `name`."""
    return logging.getLogger(name.rpartition(".")[0] or name)


def set_logging_level(verbosity: int | str) -> None:
    _logger.setLevel(verbosity)
