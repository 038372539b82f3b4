"""Builds the chat template that both training and the export use.

A template takes arguments, such as whether to think, and some templates print today's date.
playtune writes its choices into a preamble of the template itself. Anyone who loads the export then
gets the same prompts without passing any arguments.
"""

import json
import re
from datetime import datetime
from typing import Any

from playtune.games import tools

THINK, END_OF_THINKING = "<think>", "</think>"

# A base model has never seen a chat's special tokens, and LoRA does not train their embeddings.
# So this template uses plain words, and the end token that the model knows from pretraining.
_FOR_A_BASE_MODEL = """\
{%- for message in messages %}
    {{- message.role | capitalize + ":\\n" + message.content }}
    {{- (eos_token if message.role == "assistant" else "") + "\\n\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "Assistant:\\n" + ("<think>\\n" if enable_thinking else "") }}
{%- endif %}"""

# This preamble lists the tools in the first message, writes calls in Qwen's format, and turns tool
# results into user messages.
_TOOLS_BY_CONVENTION = """\
{%- if tools %}
    {%- set plain = namespace(rules=CONVENTION, messages=[], last_role="") %}
    {%- for tool in tools %}
        {%- set plain.rules = plain.rules + "\\n" + (tool.function or tool) | tojson %}
    {%- endfor %}
    {%- for message in messages %}
        {%- set turn = namespace(role=message.role, content=message.content or "") %}
        {%- for entry in message.tool_calls or [] %}
            {%- set called = entry.function or entry %}
            {%- set written = {"name": called.name, "arguments": called.arguments} | tojson %}
            {%- set turn.content = turn.content + ("\\n" if turn.content else "") %}
            {%- set turn.content = turn.content + "<tool_call>\\n" + written + "\\n</tool_call>" %}
        {%- endfor %}
        {%- if loop.first and message.role == "system" %}
            {%- set turn.content = turn.content + "\\n\\n" + plain.rules %}
        {%- elif loop.first %}
            {%- set turn.content = plain.rules + "\\n\\n" + turn.content %}
        {%- elif message.role == "tool" %}
            {%- set turn.role = "user" %}
            {%- set turn.content = "<tool_response>\\n" + turn.content + "\\n</tool_response>" %}
            {%- if plain.last_role == "tool" %}
                {%- set turn.content = plain.messages[-1].content + "\\n" + turn.content %}
                {%- set plain.messages = plain.messages[:-1] %}
            {%- endif %}
        {%- endif %}
        {%- set plain.messages = plain.messages + [{"role": turn.role, "content": turn.content}] %}
        {%- set plain.last_role = message.role %}
    {%- endfor %}
    {%- set messages = plain.messages %}
    {%- set tools = none %}
{%- endif %}
""".replace("CONVENTION", json.dumps(tools.CONVENTION))

_FIXED_DATE = datetime(2025, 1, 1)


def own_template(tokenizer: Any) -> str | None:
    """Return the tokenizer's template, joined with its template for tools if it has one."""
    if not isinstance(template := tokenizer.chat_template, dict):
        return template or None
    return joined(template)


def joined(named: dict[str, str]) -> str | None:
    """Join named templates into one template, which chooses among them as transformers does."""
    if "tool_use" not in named or "default" not in named:
        return named.get("default")
    with_tools, without = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


def base_model_template(tokenizer: Any) -> str:
    adds_start_token = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return ("{{- bos_token }}\n" if adds_start_token else "") + _FOR_A_BASE_MODEL


def with_choices(template: str, thinking: bool) -> str:
    """Make `thinking` the template's default, and replace today's date with a fixed one.

    With the real date, a run that is resumed the next day would get different prompts.
    """
    if "strftime_now" in template:
        codes = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
        steps = "".join(f' | replace("{code}", "{_FIXED_DATE.strftime(code)}")' for code in codes)
        macro = f"{{%- macro strftime_now(form) %}}{{{{- form{steps} }}}}{{%- endmacro %}}\n"
        template = macro * (macro not in template) + template
    if "enable_thinking" in template:
        plain = template.replace(_thinking_default(True), "").replace(_thinking_default(False), "")
        template = _thinking_default(thinking) + plain
    return template


def is_from_a_thinking_run(template: str) -> bool:
    return _thinking_default(True) in template


def _thinking_default(thinking: bool) -> str:
    return (
        "{%- if enable_thinking is not defined %}"
        f"{{%- set enable_thinking = {json.dumps(thinking)} %}}{{%- endif %}}\n"
    )


def with_tools_by_convention(template: str) -> str:
    """Add tool support to a template that does not ask for calls in Qwen's format."""
    return _TOOLS_BY_CONVENTION + template
