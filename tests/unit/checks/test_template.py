import copy

import pytest

from playtune.checks.template import lost_message
from playtune.models.chat import Chat

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
HEADER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PROMPTS = [
    [{"role": role, "content": f"A {role}'s words"} for role in roles]
    for roles in (["user"], ["system", "user"], ["system", "user", "assistant", "user"])
]


@pytest.mark.parametrize(
    ("loop", "lost"),
    [
        ("{% for m in messages if m.role != 'system' %}", "system message, number 1 of 2"),
        ("{% for m in messages if m.role != 'assistant' %}", "assistant message, number 3 of 4"),
        ("{% for m in messages[-2:] %}", "system message, number 1 of 4"),
    ],
)
def test_a_message_that_the_template_skips_is_named(chat, loop, lost):
    assert lost_message(chat, PROMPTS) is None
    tokenizer = copy.copy(chat.tokenizer)
    tokenizer.chat_template = loop + TURN + HEADER
    assert lost in lost_message(Chat(tokenizer), PROMPTS)
    assert lost_message(Chat(tokenizer), PROMPTS[:1]) is None
