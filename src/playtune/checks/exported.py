"""Sends requests about an export to reloading.py, in this process or in a subprocess."""

import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from playtune.checks import reloading
from playtune.models.backends.base import Backend
from playtune.models.player import ModelPlayer
from playtune.models.samples import Completion, Request
from playtune.utils.processes import start_python

_BUDGETS_AT_ONCE = 2  # A token in the KV cache takes far less memory than one in training.
_REPLIES = ('{"result"', '{"failure"')

Result = TypeVar("Result")
Respond = Callable[[str, dict[str, Any]], dict[str, Any]]


class ReloadingFailed(Exception):
    def __init__(self, cause: str, is_broken: bool) -> None:
        super().__init__(cause)
        self.is_broken = is_broken
        """Whether the export, rather than the machine, caused the failure."""


@dataclass(frozen=True)
class Exported:
    folder: Path
    backend: Backend
    device: str
    respond: Respond

    def ask(self, request: str, **arguments: Any) -> Any:
        """Call the method of `reloading.Reloaded` that `request` names, and return its result."""
        reply = self.respond(
            request, arguments | {"merged": str(self.folder), "device": self.device}
        )
        if "failure" in reply:
            raise ReloadingFailed(reply["failure"], reply["broken"])
        return reply["result"]

    def player(self) -> ModelPlayer:
        """Return the export as a player, which decodes with the export's generation_config.json."""
        settings = self.backend.spec
        max_prompt_tokens = settings.context - settings.max_answer_tokens
        cache: dict[Any, Completion] | None = None if settings.eval_temperature else {}
        return ModelPlayer(self.backend.chat, self._sample, max_prompt_tokens, cache)

    def _sample(self, requests: Sequence[Request]) -> list[Completion]:
        settings, answers = self.backend.spec, []
        longest = max(len(request.prompt) for request in requests) + settings.max_answer_tokens
        rows = max(_BUDGETS_AT_ONCE * settings.token_budget // longest, 1)
        for first in range(0, len(requests), rows):
            prompts = [list(request.prompt) for request in requests[first : first + rows]]
            answers += self.ask("generate", prompts=prompts, seed=requests[first].seed)
        return [Completion(self.backend.chat.up_to_stop(ids), ()) for ids in answers]


def with_export(folder: Path, backend: Backend, use: Callable[[Exported], Result]) -> Result:
    """Call `use` on the export. If that fails on the GPU, retry on the CPU."""
    if backend.spec.backend == "cpu":
        return use(Exported(folder, backend, "cpu", reloading.Reloaded().respond))
    backend.release_memory()
    try:
        with _another_process() as respond:
            return use(Exported(folder, backend, backend.model.device.type, respond))
    except ReloadingFailed as failure:  # This process may have exclusive use of the GPU.
        if failure.is_broken:
            raise
        backend.say(f"The export failed on the GPU ({failure}), so it is tried on the CPU.")
    with _another_process() as respond:
        return use(Exported(folder, backend, "cpu", respond))


@contextmanager
def _another_process() -> Iterator[Respond]:
    """Run reloading.py in a subprocess, since Unsloth has patched transformers in this process."""
    process = start_python(
        reloading.__file__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def respond(request: str, arguments: dict[str, Any]) -> dict[str, Any]:
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([request, arguments]), file=process.stdin, flush=True)
        # Skip anything that a library printed while it was being imported.
        if reply := next((line for line in process.stdout if line.startswith(_REPLIES)), None):
            return dict(json.loads(reply))
        raise ReloadingFailed(f"its process ended with status {process.wait()}", is_broken=False)

    try:
        yield respond
    finally:
        process.kill()
        process.communicate()
