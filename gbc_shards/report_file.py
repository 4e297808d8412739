"""`export_report.json` as text. It may be another writer's, so only the values that we set are rewritten."""

import json
import re
from typing import Any

import msgspec

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.storage.location import Location
from gbc_shards.versions import check_version

REPORT, KEY, VERSION = "export_report.json", "gbc_webmix", 3
_PUNCTUATION = re.compile(r"\s*[{,:]\s*")


class ReportText:
    """The whole file, with its top-level values in `data`. A missing file reads as an empty one."""

    def __init__(self, file: Location) -> None:
        self.file = file
        try:
            self.text = file.read_all(limits.VALUE_BYTES).decode("utf-8-sig") if file.exists() else "{}\n"
            self.data = json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise GbcError(f"{file}: this is not valid UTF-8 JSON ({error}). Mend it.") from None
        if not isinstance(self.data, dict):
            raise GbcError(f"{file}: the report is not a JSON object. Mend it, or move it away.")

    def ours(self, kind: Any, defaults: dict[str, object] | None = None) -> Any:
        """Return our part as that type, or None if the file has none. `defaults` stand in for absent fields."""
        ours = self.data.get(KEY)
        if isinstance(ours, dict):
            ours = {"version": VERSION, **(defaults or {}), **ours}
            if isinstance(ours["version"], int):
                check_version(ours["version"], VERSION, self.file)
                ours["version"] = VERSION  # each version only adds fields
        try:
            return msgspec.convert(ours, kind | None, str_keys=True)
        except msgspec.ValidationError as error:
            raise GbcError(f"{self.file}: under {KEY}, {error}. Mend it; the manual lists the fields.") from None

    def with_values(self, values: dict[str, object]) -> bytes:
        """Return the file's content with these top-level keys set."""
        text, newline = self.text, "\r\n" if "\r\n" in self.text else "\n"
        for key, value in values.items():
            written = json.dumps(msgspec.to_builtins(value), indent=1, ensure_ascii=False).replace("\n", f"{newline} ")
            spans = _value_spans(text)
            entry = f"{newline} {json.dumps(key)}: {written}"
            if key in spans:
                start, stop = spans[key]
                text = text[:start] + written + text[stop:]
            elif spans:
                end = max(stop for _, stop in spans.values())
                text = f"{text[:end]},{entry}{text[end:]}"
            else:
                end = text.index("{") + 1
                text = text[:end] + entry + newline + text[end:].lstrip()
        return text.encode(errors="backslashreplace")


def _value_spans(text: str) -> dict[str, tuple[int, int]]:
    """Find where each top-level value of a valid JSON object starts and stops."""
    decode, at = json.JSONDecoder().raw_decode, 0
    spans = []  # a key, its value, the next key, and so on
    while (before := _PUNCTUATION.match(text, at)) and text[before.end()] != "}":
        at = decode(text, before.end())[1]
        spans.append((before.end(), at))
    return {json.loads(text[slice(*key)]): value for key, value in zip(spans[::2], spans[1::2], strict=True)}
