"""The log: its level, its two formats, and the request's id on every line."""

from __future__ import annotations

import json
import logging
import warnings
from datetime import UTC, datetime

from runtime.server.context import CURRENT
from runtime.server.settings import Settings

logger = logging.getLogger(__name__)


class _JsonFormatter(logging.Formatter):
    """One object a line. A record's `fields` stand beside its message."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "request_id": vars(record)["request_id"],
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


def _add_request_id(record: logging.LogRecord) -> bool:
    context = CURRENT.get(None)
    record.request_id = context.id if context else "-"
    return True


def start_logging(settings: Settings) -> None:
    """To standard error. Libraries stay at `warning`, since below that they log paths, queries and URLs."""
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    handler = logging.StreamHandler()
    handler.setLevel(level)
    handler.addFilter(_add_request_id)
    if settings.log_format == "json":
        handler.setFormatter(_JsonFormatter())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(request_id)s %(message)s", handlers=[handler], force=True)
    logging.getLogger("runtime").setLevel(level)
    warnings.showwarning = lambda message, *_: logger.warning("%s", message)
