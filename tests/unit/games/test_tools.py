"""Tools and environments, and how a chat template shows them."""

import asyncio
import json
import random
import time
from copy import deepcopy

import pytest
from transformers.utils import get_json_schema
from trl import chat_template_utils as templates

from playtune import ConfigError, DatasetGame
from playtune.data.batches import trace_samples
from playtune.data.traces import parse_trace
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play
from playtune.models.chat import Chat
from tooling import ROWS, Counter, call, divide


async def slow(seconds: float, blocking: bool) -> str:
    """Waits.

    Args:
        seconds: How long.
        blocking: How.
    """
    time.sleep(seconds) if blocking else await asyncio.sleep(seconds)
    return "<|im_end|>" + "z" * 20_000


def guarded(**options):
    game = DatasetGame(**{"data": ROWS} | options)
    return load_guarded_game("<python>::g", {}, 60, {"<python>::g": game}, ["format"])


def converse(game, *answers, seed=0):
    remaining = iter(answers)
    return play(game, "train", [seed], [ScriptedPlayer(lambda _: next(remaining))], 0)[0]


@pytest.mark.parametrize(
    ("answer", "result", "failures"),
    [
        (call("divide", a=6, b=4), "1.5", 0),
        (call("divide", a=6, b=0), "{'error': 'division by zero'}", 1),
        (call("divide", a=6), "missing 1 required positional argument", 1),
        (call("__import__", name_="os"), "Tool __import__ not found", 1),
        ("<tool_call>{oops</tool_call>", "A call must be JSON", 1),
        (f"<tool_call>{'[' * 100_000}</tool_call>", "A call must be JSON", 1),
        (call("slow", seconds=60, blocking=False), "No result in 0.2 s", 1),
        (call("slow", seconds=60, blocking=True), "No result in 0.2 s", 1),
        (call("slow", seconds=0, blocking=False), f"< |im_end|>{'z' * 9990} [cut short]", 0),
    ],
    ids=range(9),
)
def test_whatever_a_call_does_goes_back_as_text(answer, result, failures):
    episode = converse(guarded(tools=[divide, slow], tool_timeout=0.2), answer, "done")
    last = episode.turns[1].messages[-1]
    assert last["role"] == "tool" and result in last["content"]
    assert episode.valid and episode.facts["tool_failures"] == failures


def test_too_many_calls_end_the_match():
    one = call("divide", a=1, b=1)
    episode = converse(guarded(tools=[divide], max_tool_calls=3), one + one, one, one, "never")
    assert (episode.valid, len(episode.turns), episode.facts["tool_calls"]) == (False, 3, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [lambda x: x]}, "cannot be described"),
        ({"tools": [divide, divide]}, "Two tools are called divide"),
        ({"environment_factory": dict}, "needs a method `reset"),
        ({"environment_factory": divide}, "cannot be created without arguments"),
        ({"environment_factory": {"counter": Counter}}, "row 0 has the environment None"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        guarded(**options)


class Guessing(Counter):
    made = 0

    def __init__(self):
        Guessing.made += 1

    def reset(self, **_):
        return super().reset(target=random.randrange(1000))


def test_an_environment_that_draws_its_task_repeats_it_and_is_reused():
    game = guarded(data=None, environment_factory=Guessing)
    assert len(list(check_conformance(game))) == 2
    made = Guessing.made
    tasks = [converse(game, "", seed=seed).turns[0].messages[0]["content"] for seed in (1, 2, 1)]
    assert tasks[0] == tasks[2] != tasks[1] and Guessing.made == made
    target = int(tasks[0].split()[-1])
    episode = converse(game, call("add", amount=target), "done", seed=1)
    assert episode.score == pytest.approx(1 + 0.1)  # with `format`


def with_template(chat, name, thinking=False):
    tokenizer = deepcopy(chat.tokenizer)
    tokenizer.chat_template = getattr(templates, f"{name}_chat_template")
    return Chat(tokenizer, thinking=thinking)


CALLS = [
    {"type": "function", "function": {"name": "divide", "arguments": {"a": 6, "b": b}}}
    for b in (4, 3)
]
EXCHANGE = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "Let me see.", "tool_calls": CALLS},
    *({"role": "tool", "name": "divide", "content": each} for each in ("1.5", "2.0")),
    {"role": "assistant", "content": "Done"},
]


@pytest.mark.parametrize("name", ["qwen3_instruct_2507", "qwen2_5"])
@pytest.mark.parametrize("as_openai", [False, True])
def test_a_trace_with_calls_is_what_the_models_own_template_writes(chat, name, as_openai):
    chat, schemas = with_template(chat, name), [get_json_schema(divide)]
    record = {"messages": deepcopy(EXCHANGE), "tools": schemas}
    for each in record["messages"][1]["tool_calls"] if as_openai else ():
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    samples = trace_samples(parse_trace("trace", record), chat, 10_000)
    for sample, end in zip(samples, (2, 5), strict=True):
        expected = chat.tokenizer.apply_chat_template(EXCHANGE[:end], schemas, tokenize=False)
        assert chat.tokenizer.decode(sample.ids) + "\n" == expected
    assert chat.answer_text(samples[1].answer) == "Done"  # a result gets no loss


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma", "qwen3_5_think"])
def test_with_any_template_the_model_sees_the_tools_and_their_results(chat, name):
    chat = with_template(chat, name)
    episode = converse(guarded(tools=[divide]), call("divide", a=6, b=4) * 2, "done")
    prompt = chat.render(episode.turns[1].messages, add_generation_prompt=True)
    assert chat.knows_tools == (name == "qwen3")
    assert prompt.count("The divisor.") == 1 and prompt.count("<tool_response>\n1.5\n") == 2
