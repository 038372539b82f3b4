"""Converts a merged model to GGUF with llama.cpp, verifies it, and writes an Ollama Modelfile."""

import importlib
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from playtune.config.adapters import whole_model
from playtune.config.settings import Settings
from playtune.evaluation.stored import judged_prompts
from playtune.games.types import Messages
from playtune.models.chat import Chat
from playtune.report.card import model_card
from playtune.storage.directory import RunDirectory, Selection
from playtune.storage.documents import read_summary, write_document
from playtune.utils.errors import ConfigError, TrainingStopped

if TYPE_CHECKING:
    import httpx

# For each type, the largest mean difference in log-probability that rounding explains, in nats.
TOLERANCES = {"f16": 0.05, "bf16": 0.1, "q8_0": 0.2}
FILE = "model.gguf"
_CONVERTER = "convert_hf_to_gguf.py"
_PROMPTS, _TOKENS, _TOP_TOKENS = 4, 16, 5
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    server: str | None

    @classmethod
    def find(cls, checkout: Path | None) -> "LlamaCpp":
        named = checkout or os.environ.get("LLAMA_CPP")
        folder = Path(named or "llama.cpp").expanduser().absolute()
        folder = folder.parent if folder.name == _CONVERTER else folder
        if not (folder / _CONVERTER).is_file():
            raise ConfigError(
                f"There is no {_CONVERTER} in {folder}. Get it with `git clone "
                "https://github.com/ggml-org/llama.cpp`, and pass that folder to --llama-cpp."
            )
        try:
            importlib.import_module("sentencepiece")
        except ImportError:
            raise ConfigError('The converter needs an extra: pip install ".[gguf]"') from None
        built = shutil.which("llama-server", path=folder / "build/bin")
        return cls(folder / _CONVERTER, built or shutil.which("llama-server"))


def export_gguf(
    llama: LlamaCpp, selection: Selection, kind: str, settings: Settings, directory: RunDirectory
) -> None:
    from playtune.models.published import load_chat

    merged = directory.path / selection.folder
    chat, _ = load_chat(whole_model(settings, str(merged)))
    prompts = judged_prompts(directory.path)
    summary = read_summary(directory.path)
    if selection.name:  # The export in the summary belongs to another adapter.
        summary.pop("export", None)
    name = f"{merged.name.replace('merged', 'gguf', 1)}.{kind}".removesuffix(".f16")
    with directory.replacing(name) as draft:
        directory.say(f"Converting {merged} to {kind}")
        _convert(llama.converter, merged, draft / FILE, kind)
        (draft / "Modelfile").write_text(modelfile(chat, settings), encoding="utf-8")
        card = model_card(settings, summary, selection, prompts, is_gguf=True)
        (draft / "README.md").write_text(card, encoding="utf-8")
        gap = None
        if llama.server:
            with _serving(
                llama.server, draft / FILE, settings.context, directory.scratch
            ) as client:
                gap = _gap(client, chat, merged, _conversations(prompts))
            _judge(gap, kind, directory)
        else:
            directory.say("Warning: the GGUF file is unchecked, since llama-server is not on PATH.")
        write_document(draft / "check.json", {"type": kind, "logprob_gap": gap})
    folder = shlex.quote(str(directory.path / name))
    directory.say(
        f"The GGUF file is in {folder}. For Ollama: ollama create NAME -f {folder}/Modelfile"
    )


def _convert(converter: Path, merged: Path, file: Path, kind: str) -> None:
    # PYTHONSAFEPATH is removed, because the converter imports packages from its own folder.
    done = subprocess.run(
        [sys.executable, converter, merged.absolute(), "--outfile", file, "--outtype", kind],
        env={name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode or not file.is_file():
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise ConfigError(
            f"llama.cpp cannot convert {merged}: {cause:.300}\nThe converter needs the whole "
            "llama.cpp checkout, and a model and tokenizer that it supports. It does not support "
            "those of the smoke profile."
        )


def _judge(gap: float, kind: str, directory: RunDirectory) -> None:
    difference = f"its log-probabilities differ from the merged model's by {gap:.2g}"
    if not gap <= TOLERANCES[kind]:
        raise TrainingStopped(
            f"The GGUF file is not the trained model, and was not kept: {difference}, but the "
            f"limit for {kind} is {TOLERANCES[kind]}. Update llama.cpp, or try another --gguf-type."
        )
    directory.say(
        "In llama-server, the GGUF file gets the same prompt tokens as in training, and "
        f"{difference}."
    )


def _conversations(prompts: Sequence[Messages]) -> list[Messages]:
    """Return a few prompts that the run was evaluated on, and one unrelated prompt."""
    without_tools = [
        prompt for prompt in prompts if all(message["role"] != "tool" for message in prompt)
    ]
    plain = [{"role": "user", "content": "What is 12.5 + 3,400? Explain, s'il vous pla\u00eet."}]
    return [*without_tools[: _PROMPTS - 1], plain]


@contextmanager
def _serving(server: str, file: Path, context: int, scratch: Path) -> Iterator["httpx.Client"]:
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key, log = free.getsockname()[1], secrets.token_hex(), scratch / "llama-server.log"
    options = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", str(context), "--jinja"]
    with (
        log.open("w") as output,
        subprocess.Popen(
            [server, "--model", file, "--parallel", "1", *options],
            env=os.environ | {"LLAMA_API_KEY": key},
            stdout=output,
            stderr=output,
        ) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {key}"},
            timeout=_TIMEOUT_SECONDS,
            trust_env=False,
        ) as client,
    ):
        try:
            end = time.monotonic() + _TIMEOUT_SECONDS
            while process.poll() is None and time.monotonic() < end and not _is_ready(client):
                time.sleep(0.2)
            if not _is_ready(client):
                raise httpx.HTTPError("it did not start")
            yield client
        except httpx.HTTPError as error:
            last = log.read_text(errors="replace").strip().split("\n")[-3:]
            raise TrainingStopped(
                f"llama-server cannot run the GGUF file, which was not kept ({error}). Use the "
                "converter and the server from the same llama.cpp release.\n" + "\n".join(last)
            ) from None
        finally:
            process.kill()


def _is_ready(client: "httpx.Client") -> bool:
    import httpx

    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def _gap(
    client: "httpx.Client", chat: Chat, merged: Path, conversations: Sequence[Messages]
) -> float:
    """Return the mean difference in log-probability between the GGUF file and the merged model.

    The mean covers the few likeliest tokens at each position of the answers. The top token alone
    would say little, because its probability is often close to 1.
    """
    from playtune.checks import reloading

    def post(path: str, **body: Any) -> Any:
        return client.post(path, json=body).raise_for_status().json()

    examples, likeliest = [], []
    for messages in conversations:
        ids, switch = chat.prompt_ids(messages), {"enable_thinking": chat.thinking}
        shown = [{"role": message["role"], "content": message["content"]} for message in messages]
        text = post("/apply-template", messages=shown, chat_template_kwargs=switch)["prompt"]
        server_ids = post("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]
        if tuple(server_ids) != chat.prompt_ids(shown):
            raise TrainingStopped(
                "llama.cpp tokenizes a prompt differently than training did, so the GGUF file was "
                f"not kept. Its prompt is {text!r:.500}. Update llama.cpp."
            )
        options = {"n_predict": _TOKENS, "temperature": 0, "n_probs": _TOP_TOKENS}
        positions = post("/completion", prompt=ids, **options)["completion_probabilities"]
        examples.append((list(ids), [position["id"] for position in positions]))
        likeliest += [position["top_logprobs"] for position in positions]
    expected = reloading.probabilities(str(merged), examples).log()
    return fmean(
        abs(token["logprob"] - float(row[token["id"]]))
        for row, top_tokens in zip(expected, likeliest, strict=True)
        for token in top_tokens
    )


def modelfile(chat: Chat, settings: Settings) -> str:
    """Return an Ollama Modelfile with the run's template, stop tokens and decoding settings.

    Ollama uses Go templates, so this one is built from the text that the Jinja template renders.
    """

    def around(*roles: str) -> list[str]:
        text = chat.render([{"role": role, "content": "@@"} for role in roles], True)
        parts = text.removeprefix(chat.tokenizer.bos_token or "" if adds_start else "").split("@@")
        return ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in parts]

    adds_start = bool(chat.tokenizer.encode(""))
    first, asked, answered, last = around("user", "assistant", "user")
    system, after_system = first, '{{ "\\n\\n" }}'
    with suppress(TemplateError, ValueError):
        system, after_system, _ = around("system", "user")
    template = (
        '{{ range $i, $m := .Messages }}{{ if eq .Role "system" }}'
        + system
        + '{{ else if eq .Role "assistant" }}'
        + asked
        + f"{{{{ else if eq $i 0 }}}}{first}{{{{ else if eq $i 1 }}}}{after_system}"
        + f"{{{{ else }}}}{answered}{{{{ end }}}}{{{{ .Content }}}}{{{{ end }}}}{last}"
    )
    stops = (chat.tokenizer.decode([token]) for token in sorted(chat.stop_ids))
    values = [
        *(("stop", json.dumps(stop, ensure_ascii=False)) for stop in stops),
        ("temperature", settings.eval_temperature),
        # Ollama's defaults would truncate the sampling distribution and penalise repeats.
        *(("top_k", 0), ("top_p", 1), ("min_p", 0), ("repeat_penalty", 1)),
        *(("num_predict", settings.max_answer_tokens), ("num_ctx", settings.context)),
    ]
    lines = (f"PARAMETER {name} {value}\n" for name, value in values)
    return f'FROM ./{FILE}\nTEMPLATE """{template}"""\n' + "".join(lines)
