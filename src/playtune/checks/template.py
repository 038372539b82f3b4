"""Checks that prompts, SFT samples and end tokens follow the model's chat template."""

from collections.abc import Sequence

from jinja2 import TemplateError

from playtune.checks.findings import Findings
from playtune.data.batches import trace_samples
from playtune.data.traces import Trace
from playtune.games.loop import Decision
from playtune.games.types import Messages
from playtune.models.backends.base import Backend
from playtune.models.chat import Chat
from playtune.models.samples import Ids, common_length

_QUESTION, _ANSWER = "QUESTION", "ANSWER"
_MOST_SHAPES = 200
_FIX = "Give a corrected template with --set chat_template=FILE, or pass another --model."


def check_template(
    backend: Backend, prompts: Sequence[Messages], findings: Findings, has_sft: bool
) -> None:
    chat = backend.chat
    if (
        fault := _fault_in_template(chat)
        or lost_message(chat, prompts)
        or _fault_in_paths(backend, prompts[0], has_sft)
    ):
        findings.report("template", fault)


def lost_message(chat: Chat, prompts: Sequence[Messages]) -> str | None:
    """Describe a message that the chat template drops or refuses, if there is one.

    Some templates skip a role that they do not know, or every system message after the first.
    """
    by_roles = {tuple(message["role"] for message in messages): messages for messages in prompts}
    for messages in sorted(by_roles.values(), key=len)[:_MOST_SHAPES]:
        marked = [message | {"content": f"MESSAGE{n}."} for n, message in enumerate(messages)]
        try:
            text = chat.render(marked, add_generation_prompt=True)
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            return (
                f"The chat template refuses messages with the roles {roles:.200}: {error}. {_FIX}"
            )
        for number, message in enumerate(marked, 1):
            if message["content"] not in text:
                return (
                    f"The chat template leaves out the {message['role']} message, number {number} "
                    f"of {len(marked)}, so the model would never read "
                    f"{messages[number - 1]['content']!r:.100}. {_FIX}"
                )
    return None


def _fault_in_template(chat: Chat) -> str | None:
    question = [{"role": "user", "content": _QUESTION}]
    exchange = [*question, {"role": "assistant", "content": _ANSWER}]
    asked = chat.render(question, add_generation_prompt=True)
    _, rendered_question, tail = asked.rpartition(_QUESTION)
    before, _, ending = chat.render(exchange, add_generation_prompt=False).rpartition(_ANSWER)
    between = before.rpartition(_QUESTION)[2]
    if not rendered_question:
        return f"The chat template leaves out the user's message: it gives {asked!r:.200}. {_FIX}"
    # Mistral's `[/INST]` both closes the question and opens the answer.
    if not tail.strip() or (not chat.answer_header() and between.strip() != tail.strip()):
        return (
            f"The chat template does not open an answer: a prompt ends with {asked[-60:]!r}. The "
            f"model would end the user's turn and say nothing. {_FIX}"
        )
    closing = [
        token for token in chat.encode(ending) if token in chat.tokenizer.added_tokens_decoder
    ]
    if closing and chat.stop_ids.isdisjoint(closing):
        return (
            f"The chat template ends an answer with {_shown(chat, closing[:1])}, but sampling "
            f"stops only at {_shown(chat, sorted(chat.stop_ids))}. Set eos_token in the model's "
            "tokenizer_config.json. For a base model, pass --set chat_template=FILE, with a "
            "template that ends each answer with {{ eos_token }}."
        )
    return None


def _fault_in_paths(backend: Backend, messages: Messages, has_sft: bool) -> str | None:
    """Compare the prompt ids of sampling and of SFT with those from the tokenizer itself.

    Rollouts and evaluation share one player, so the check of sampling covers both.
    """
    chat, tokenizer = backend.chat, backend.chat.tokenizer
    with backend.player(1.0, max_tokens=1) as player:
        [turn] = player.answer([Decision(messages, 0)])
    assert turn
    expected = tuple(
        tokenizer.apply_chat_template(
            **chat.template_arguments(messages), add_generation_prompt=True, return_dict=False
        )
    )
    if turn.prompt_ids[:2] == (tokenizer.bos_token_id,) * 2:
        return f"Prompts start with {tokenizer.bos_token!r} twice. {_FIX}"
    if turn.prompt_ids != expected:
        return _difference(chat, "Sampling", turn.prompt_ids, expected)
    if has_sft:
        trace = Trace("the game's prompt", [*messages, {"role": "assistant", "content": _ANSWER}])
        row = trace_samples(trace, chat, context=len(expected) + 100)[-1]
        if row.prompt != expected:
            return _difference(chat, "SFT", row.prompt, expected)
        if row.answer[-1] not in chat.stop_ids:
            return f"SFT would not teach the model to stop: its answers lack an end token. {_FIX}"
    return None


def _difference(chat: Chat, path: str, ids: Ids, expected: Ids) -> str:
    first = common_length(ids, expected)
    is_bare = not chat.tokenizer.decode(list(ids)).endswith(chat.answer_header())
    problem = "lack the chat template" if is_bare else "differ from the chat template"
    return (
        f"{path} prompts {problem}: from token {first} they have {_shown(chat, ids[first:])}, and "
        f"the template has {_shown(chat, expected[first:])}. The model would be trained on prompts "
        "that it never gets at inference. Remove any code that alters the tokenizer."
    )


def _shown(chat: Chat, ids: Sequence[int]) -> str:
    return repr(chat.tokenizer.decode(list(ids[:8])))
