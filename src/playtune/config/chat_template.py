"""Reads the setting `chat_template`, and the template that was saved beside an adapter."""

import json
from pathlib import Path
from typing import Any

from playtune.utils.errors import ConfigError
from playtune.utils.files import read_text

TEMPLATE_FILE, TOKENIZER_FILE = "chat_template.jinja", "tokenizer_config.json"
_MAX_BYTES = 16 * 2**20


def template_text(setting: object) -> str | None:
    """Return the Jinja text of the setting `chat_template`.

    The setting may be the text itself, a file, or a model's folder. A run stores the text, so it
    does not depend on the file afterwards.
    """
    if setting is None:
        return None
    if _is_jinja(value := str(setting)):
        return value
    path = Path(value).expanduser()
    if not value or len(value) > 255 or not path.exists():
        raise ConfigError(
            f"chat_template is {value!r:.100}, which is neither a Jinja template nor a file. "
            "Check the path."
        )
    if path.is_dir():
        text = template_in(path)
    elif path.suffix.lower() == ".json":
        text = _default_of(_read_json(path))
    else:
        text = read_text(path, _MAX_BYTES)
    if not text or not _is_jinja(text):
        raise ConfigError(f"{path} holds no Jinja template. Give a file such as {TEMPLATE_FILE}.")
    return text


def template_in(folder: Path) -> str | None:
    """Return the template that was saved in this folder with a tokenizer, if there is one.

    That tokenizer's BOS and EOS tokens are written into the template, because the model's tokenizer
    may have different ones.
    """
    config = _read_json(file) if (file := folder / TOKENIZER_FILE).is_file() else {}
    has_file = (folder / TEMPLATE_FILE).is_file()
    text = read_text(folder / TEMPLATE_FILE, _MAX_BYTES) if has_file else _default_of(config)
    for name in ("bos_token", "eos_token"):
        token = config.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if text and token and name in text:
            text = f"{{%- set {name} = {json.dumps(token, ensure_ascii=False)} %}}\n{text}"
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _default_of(config: dict[str, Any]) -> str | None:
    match config.get("chat_template"):
        case str(text):
            return text
        case list(named):
            return next((entry["template"] for entry in named if entry["name"] == "default"), None)
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path, _MAX_BYTES)))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a JSON object ({error}). Restore it.") from None
