"""Keep the password and the signature of a URL out of logs, messages and stored files."""

import logging
import re
from typing import Any

_PASSWORD = re.compile(r'(?<=://)(?<!abfs://)(?<!abfss://)[^\s/?"]*@')  # on Azure, a container stands there
_QUERY = re.compile(r"""(https?://[^\s?"]*)\?([^\s'"]*[^\s'":,;)])""", re.IGNORECASE)
_HARMLESS = {"alt", "dl", "download", "file", "filename", "format", "id", "path", "raw", "version", "versionid"}


def without_secrets(data: Any) -> Any:
    """Redact each URL in a text or in JSON data. Of a query it keeps the fields that are known to name a file."""
    if isinstance(data, dict):
        return {key: without_secrets(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(without_secrets, data))
    return _QUERY.sub(_with_harmless_fields, _PASSWORD.sub("", data)) if isinstance(data, str) else data


def _with_harmless_fields(url: re.Match[str]) -> str:
    kept = [field for field in url[2].split("&") if field.partition("=")[0].lower() in _HARMLESS]
    return f"{url[1]}?{'&'.join(kept)}" if kept else url[1]


def logger_for(name: str) -> logging.Logger:
    """Give a module its logger, which redacts every line."""
    logger = logging.getLogger(name)
    logger.addFilter(_redact)
    return logger


def _redact(record: logging.LogRecord) -> bool:
    if "://" in (message := record.getMessage()):
        record.msg, record.args = without_secrets(message), ()
    return True
