"""What reaches the terminal."""

import logging
import warnings

import dagster as dg


def hide_beta_notices() -> None:
    """Two notices that no user can act on: for our data versions, and for Dagster's own parsing of `*`."""
    for subject in ("`data_version` of initializer `Output.__init__`", "`include_sources` of function"):
        warnings.filterwarnings("ignore", f"Parameter {subject}", dg.BetaWarning)


class _OwnLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {label}{vars(record)['dagster_meta']['orig_message']}"


@dg.logger
def plain_logger(context: dg.InitLoggerContext) -> logging.Logger:
    """Only the steps' own lines. For runs in this process, whose failures are raised."""
    handler = logging.StreamHandler()
    logger = logging.Logger("sae_pipeline.console", logging.INFO)
    handler.addFilter(lambda record: vars(record)["dagster_meta"]["dagster_event"] is None)
    handler.setFormatter(_OwnLines())
    logger.addHandler(handler)
    return logger
