import json

import pytest

from playtune import SFT
from playtune.errors import BadInput
from playtune.training.traces import batches, read_traces, stage_traces, trace_rows

QUESTION, ANSWER = "Caf\u00e9 or\u2028tea?", "Tea."
USER, ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
EXCHANGE = f"{PROMPT}{ANSWER}<|im_end|>\n"
CLEAN = json.dumps({"messages": [USER, ASSISTANT]}, ensure_ascii=False)


@pytest.fixture
def rows_of(tmp_path, chat):
    def read(content, context=200):
        path = tmp_path / "traces.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        rows = [row for trace in read_traces(path) for row in trace_rows(trace, chat, context)]
        return [tuple(chat.tokenizer.decode(ids) for ids in (r.prompt, r.answer)) for r in rows]

    return read


@pytest.mark.parametrize(
    "content",
    [
        {"messages": [USER, ASSISTANT], "id": 7},
        {"messages": [USER | {"role": "User"}, ASSISTANT]},
        {"prompt": QUESTION, "completion": ANSWER},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"text": EXCHANGE},
        {"text": PROMPT + ANSWER},
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\r\n{CLEAN}\r\n \r\n".encode(),
    ],
)
def test_every_form_gives_the_same_row_with_loss_on_the_answer_only(rows_of, content):
    assert rows_of(content) == [(PROMPT, f"{ANSWER}<|im_end|>")]


def test_each_answer_of_a_conversation_is_a_row_unless_it_is_in_the_prompt(rows_of):
    both = [(prompt, f"{ANSWER}<|im_end|>") for prompt in (PROMPT, EXCHANGE + PROMPT)]
    assert rows_of({"messages": [USER, ASSISTANT] * 2}) == both
    assert rows_of({"text": EXCHANGE * 2}) == both
    assert rows_of({"prompt": [USER, ASSISTANT, USER], "completion": ANSWER}) == both[1:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (f"{CLEAN}\n\n{{oops".encode(), "line 3: not JSON"),
        (b'{"text": "caf\xe9"}', "line 1: this is not UTF-8"),
        ({"text": "\ud800"}, "line 1: not JSON"),
        ({"question": "?"}, "line 1: not a trace"),
        ({"messages": [USER]}, "line 1: it needs a prompt, then"),
        ({"prompt": QUESTION, "completion": " "}, "not empty"),
        ({"messages": [{"role": "robot", "content": ""}]}, 'needs a "role"'),
        ({"text": "[INST] Tea? [/INST] Tea."}, "this model's chat template"),
        ({"prompt": "? " * 200, "completion": ANSWER}, "line 1 has .* raise context"),
    ],
)
def test_a_bad_trace_is_named(rows_of, content, message):
    with pytest.raises(BadInput, match=message):
        rows_of(content)


def test_every_pass_uses_every_trace_once(tmp_path, chat):
    path = tmp_path / "traces.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "?", "completion": c}) for c in "abcde"))
    stage = SFT(steps=5, batch_size=2, traces=str(path))
    steps = batches(stage, stage_traces(stage, None, run_seed=0), chat, 200)
    answers = [chat.answer_text(row.answer) for rows in steps for row in rows]
    assert [len(rows) for rows in steps] == [2] * 5
    assert sorted(answers[:5]) == sorted(answers[5:]) == list("abcde")
    assert answers[:5] != answers[5:]
