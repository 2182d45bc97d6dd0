"""Keep the password and the signature of a URL out of logs, messages and stored files."""

import hashlib
import logging
import re
from typing import Any

_PASSWORD = re.compile(r'(?<=://)(?<!abfs://)(?<!abfss://)[^\s/?"]*@')  # on Azure, a container stands there
_QUERY = re.compile(r"""(https?://[^\s?"]*)\?([^\s'"]*[^\s'":,;)])""", re.IGNORECASE)
_HARMLESS = {"alt", "dl", "download", "file", "filename", "format", "id", "path", "raw", "version", "versionid"}


def without_secrets(data: Any, telling_apart: bool = False) -> Any:
    """Redact each URL in a text or in JSON data. Of a query it keeps the fields that are known to name a file.

    With `telling_apart`, a text that loses other fields gets a digest, so that a change of those still shows.
    """
    if isinstance(data, dict):
        return {key: without_secrets(value, telling_apart) for key, value in data.items()}
    if isinstance(data, list):
        return [without_secrets(value, telling_apart) for value in data]
    if not isinstance(data, str):
        return data
    text = _PASSWORD.sub("", data)
    redacted = _QUERY.sub(_with_harmless_fields, text)
    if telling_apart and redacted != text:
        return f"{redacted} <query {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}>"
    return redacted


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
