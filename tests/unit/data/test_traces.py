import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playtune import SFT
from playtune.data.batches import batches, stage_traces, trace_samples
from playtune.data.traces import open_traces, read_traces
from playtune.models.chat import Chat
from playtune.rows import json_files
from playtune.utils import files
from playtune.utils.errors import ConfigError
from toy_games import Colours

QUESTION, ANSWER = "Caf\u00e9 or\u2028tea?", "Tea."
USER, ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
EXCHANGE = f"{PROMPT}{ANSWER}<|im_end|>\n"
PARTS = [{"type": "text", "text": QUESTION[:4]}, {"type": "text", "text": QUESTION[4:]}]
CLEAN = json.dumps({"messages": [USER, ASSISTANT]}, ensure_ascii=False)


@pytest.fixture
def samples_of(tmp_path, chat):
    def read(content, context=200, template=None):
        own = Chat(chat.tokenizer, template=template) if template else chat
        path = tmp_path / "traces.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        rows = [
            row
            for trace in read_traces(open_traces(path))
            for row in trace_samples(trace, own, context)
        ]
        return [tuple(chat.tokenizer.decode(ids) for ids in (r.prompt, r.answer)) for r in rows]

    return read


@pytest.mark.parametrize(
    "content",
    [
        {"messages": [USER, ASSISTANT], "id": 7},
        {"messages": [USER | {"role": "User"}, ASSISTANT]},
        {"prompt": QUESTION, "completion": ANSWER},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"conversations": [{"from": "Human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
        {"instruction": QUESTION, "input": "", "output": ANSWER, "text": "### Instruction: ..."},
        {"Instruction": "", "Input": QUESTION, "Output": ANSWER, "messages": None, "system": ""},
        {"messages": [USER | {"content": PARTS}, ASSISTANT | {"content": [ANSWER]}]},
        {"prompt": PARTS, "completion": f"{ANSWER}<|im_end|>\n"},
        {"prompt": PROMPT, "completion": ANSWER},
        [USER, ASSISTANT],
        [[USER, ASSISTANT]],
        [{"messages": [USER, ASSISTANT]}],
        json.dumps([json.loads(CLEAN)], indent=2).replace("\n", "\r\n").encode("utf-16"),
        json.dumps(json.loads(CLEAN), indent=2).encode(),
        {"text": EXCHANGE},
        {"text": PROMPT + ANSWER},
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\r\n{CLEAN}\r\n \r\n".encode(),
    ],
)
def test_every_form_gives_the_same_row_with_loss_on_the_answer_only(samples_of, content):
    assert samples_of(content) == [(PROMPT, f"{ANSWER}<|im_end|>")]


def test_each_answer_of_a_conversation_is_a_row_unless_it_is_in_the_prompt(samples_of):
    both = [(prompt, f"{ANSWER}<|im_end|>") for prompt in (PROMPT, EXCHANGE + PROMPT)]
    assert samples_of({"messages": [USER, ASSISTANT] * 2}) == both
    assert samples_of({"text": EXCHANGE * 2}) == both
    assert samples_of({"prompt": [USER, ASSISTANT, USER], "completion": ANSWER}) == both[1:]
    assert samples_of({"messages": [USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT]}) == both[1:]
    alpaca = {"instruction": QUESTION, "output": ANSWER, "history": [[QUESTION, ANSWER]]}
    assert samples_of(alpaca) == both


def test_alpacas_fields_become_the_messages_that_the_docs_state(samples_of):
    texts = {"system": "Be brief.", "user": "Add.\n\n40 and 2", "assistant": "42"}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    alpaca = {"system": "Be brief.", "instruction": "Add.", "input": "40 and 2", "output": 42}
    assert samples_of(alpaca) == samples_of({"messages": messages, "system": "Be brief."})


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.text().filter(str.strip), min_size=1, max_size=4),
    st.sampled_from([None, 0, 2]),
    st.sampled_from(["{}", "[{}]"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
)
def test_however_a_file_is_saved_every_trace_is_read_whole(
    tmp_path_factory, answers, indent, frame, newline, encoding
):
    records = [{"prompt": "?", "completion": answer} for answer in answers]
    texts = (json.dumps(record, indent=indent, ensure_ascii=False) for record in records)
    text = frame.format(("\n\n" if frame == "{}" else ",").join(texts))
    path = tmp_path_factory.mktemp("saved") / "traces.json"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    traces = read_traces(open_traces(path))
    assert [trace.content[1]["content"] for trace in traces] == answers
    assert len({trace.origin for trace in traces}) == len(answers)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (f"{CLEAN}\n\n{{oops".encode(), "line 3: not JSON"),
        (b'{"text": "caf\xe9"}', "line 1: this is not UTF-8"),
        ({"text": "\ud800"}, "line 1: it contains invalid Unicode"),
        (f"{CLEAN}\n{CLEAN[:-1]}\n{CLEAN}".encode(), "line 2: not JSON"),
        (f"[\n{CLEAN},\n{CLEAN}\n{CLEAN}]".encode(), "line 4: not JSON"),
        (f"[\n {CLEAN},\n {{}}\n]".encode(), "line 3, trace 2: not a trace"),
        (f"[{CLEAN}, 7]".encode(), "line 1, trace 2: not a trace"),
        (b"[" * 100_000, "line 1: not JSON"),
        (b"[]", "is empty"),
        ({"prompt": [{"type": "image_url"}], "completion": ANSWER}, "is not text"),
        ({"prompt": QUESTION, "completion": 1.5}, "1.5 is not text"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{}]}]}, "a tool call"),
        ({"instruction": "?", "output": "!", "history": ["?"]}, "pairs"),
        ({"system": "a", "messages": [USER | {"role": "system"}, USER, ASSISTANT]}, "differs"),
        ({"prompt": "[INST] Tea? [/INST]", "completion": ANSWER}, "marker .INST."),
        ({"prompt": QUESTION, "completion": "Tea.<|eot_id|>"}, "marker <.eot_id.>"),
        ({"prompt": QUESTION, "completion": "<|im_end|>"}, "an answer is empty"),
        ({"text": PROMPT + "Tea.<end_of_turn>"}, "<end_of_turn>, from another model's template"),
        ({"text": PROMPT + "<think>\n\n</think>\n\nTea."}, "which a template adds"),
        ({"prompt": QUESTION, "completion": "Tea.</s>"}, "has '</s>'"),
        ({"instruction": " ", "output": ANSWER}, "it needs a prompt"),
        ({"text": "<s>" + EXCHANGE}, "does not start with"),
        ({"text": EXCHANGE + "With milk."}, "an answer does not end at"),
        ({"text": PROMPT + ANSWER + EXCHANGE}, "an answer does not end at"),
        ({"text": "### Instruction: Tea? ### Response: Tea."}, "which starts an answer"),
        ({"question": "?"}, "line 1: not a trace"),
        ({"messages": [USER]}, "line 1: it needs a prompt, then"),
        ({"prompt": QUESTION, "completion": " "}, "not empty"),
        ({"messages": [{"role": "robot", "content": ""}]}, 'needs a "role"'),
        ({"text": "[INST] Tea? [/INST] Tea."}, "this model's chat template"),
        ({"prompt": "? " * 200, "completion": ANSWER}, "line 1 has .* raise context"),
    ],
)
def test_a_bad_trace_is_named(samples_of, content, message):
    with pytest.raises(ConfigError, match=message):
        samples_of(content)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_FILE_BYTES", "Pass a part of it"), ("MOST_CHARACTERS", "line 1 is over 50 char")],
)
def test_input_past_a_limit_is_refused(samples_of, monkeypatch, limit, message):
    monkeypatch.setattr(json_files if hasattr(json_files, limit) else files, limit, 50)
    with pytest.raises(ConfigError, match=message):
        samples_of(CLEAN.encode())


def test_a_conversation_that_the_template_refuses_is_named(samples_of, chat):
    strict = (
        "{% if messages[1:] and messages[0].role == messages[1].role %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
    )
    samples_of = partial(samples_of, template=strict + chat.template)
    with pytest.raises(ConfigError, match=r"line 1: .* rejects it: Roles must alternate"):
        samples_of({"messages": [USER, USER, ASSISTANT]})


def test_files_joined_on_one_line_keep_both_traces(tmp_path):
    (tmp_path / "traces.jsonl").write_bytes(2 * CLEAN.encode("utf-8-sig"))
    assert len({trace.origin for trace in read_traces(open_traces(tmp_path / "traces.jsonl"))}) == 2


def test_text_without_the_default_system_message_of_the_model_is_caught(samples_of, chat):
    system = "<|im_start|>system\nBe kind.<|im_end|>\n"
    default = "{% if messages[0].role != 'system' %}" + system + "{% endif %}"
    samples_of = partial(samples_of, template=default + chat.template)
    assert samples_of({"text": system + EXCHANGE}) == samples_of({"messages": [USER, ASSISTANT]})
    with pytest.raises(ConfigError, match="does not start with"):
        samples_of({"text": EXCHANGE})


def test_a_header_with_a_think_block_loses_no_answer_and_doubles_no_block(samples_of, chat):
    block = "<think>\n\n</think>\n\n"
    hybrid = chat.tokenizer.chat_template.replace("\n{% endif %}", f"\n{block}{{% endif %}}")
    samples_of = partial(samples_of, template=hybrid)
    assert samples_of({"text": PROMPT + block + ANSWER}) == samples_of(
        {"messages": [USER, ASSISTANT]}
    )
    with pytest.raises(ConfigError, match="only some of its answers"):
        samples_of({"text": EXCHANGE + PROMPT + block + ANSWER})
    with pytest.raises(ConfigError, match="which a template adds"):
        samples_of({"prompt": QUESTION, "completion": "<think>Hm.</think>Tea."})


def test_every_pass_uses_every_trace_once(tmp_path, chat):
    path = tmp_path / "traces.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "?", "completion": c}) for c in "abcde"))
    stage = SFT(steps=5, batch_size=2, traces=str(path))
    steps = batches(stage, stage_traces(stage, open_traces(path), Colours(), 0, dict)[0], chat, 200)
    answers = [chat.answer_text(row.answer) for rows in steps for row in rows]
    assert [len(rows) for rows in steps] == [2] * 5
    assert sorted(answers[:5]) == sorted(answers[5:]) == list("abcde")
    assert answers[:5] != answers[5:]


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"train": False}, {"Training": "false"}, {"loss_mask": 0}, {"weight": 0.0}],
)
def test_an_answer_that_is_flagged_gets_no_loss(samples_of, flag):
    wrong = ASSISTANT | {"content": "Coffee."} | flag
    taught = samples_of({"messages": [USER, wrong, USER, ASSISTANT | {"loss": True}]})
    assert [answer for _, answer in taught] == [f"{ANSWER}<|im_end|>"]
    assert "Coffee." in taught[0][0]


@pytest.mark.parametrize("flag", [{"label": False}, {"kto_tag": "False"}, {"weight": 0}])
def test_a_bad_example_is_not_taught_as_a_good_one(samples_of, flag):
    with pytest.raises(ConfigError, match="line 1: it is marked as an example not to learn"):
        samples_of({"prompt": QUESTION, "completion": ANSWER, **flag})


@pytest.mark.parametrize(
    "content",
    [
        {"messages": [USER, ASSISTANT | {"reasoning_content": "It is late.\n"}]},
        {"prompt": QUESTION, "reasoning": "It is late.", "completion": ANSWER},
        {"prompt": PROMPT, "thinking": "It is late.", "completion": ANSWER},
    ],
)
def test_without_thinking_the_reasoning_opens_the_answer(samples_of, content):
    assert samples_of(content) == [(PROMPT, f"It is late.\n\n{ANSWER}<|im_end|>")]


@pytest.mark.parametrize("reasoning", ["off", ANSWER])
def test_a_mode_or_a_repeat_is_not_taught_as_reasoning(samples_of, reasoning):
    content = {"messages": [USER, ASSISTANT], "reasoning": reasoning}
    assert samples_of(content) == [(PROMPT, f"{ANSWER}<|im_end|>")]


def test_reasoning_can_be_left_out(tmp_path, chat):
    path = tmp_path / "traces.jsonl"
    path.write_text(json.dumps([USER, ASSISTANT | {"reasoning": "It is late."}]))
    stage = SFT(steps=1, batch_size=1, traces=str(path), keep_reasoning=False)
    [trace], _ = stage_traces(stage, open_traces(path), Colours(), 0, dict)
    assert trace_samples(trace, chat, 200)[0].answer == chat.answer_ids(ANSWER)


def test_a_trace_knows_the_keys_that_were_not_read(tmp_path):
    messages = [USER | {"name": "ann"}, ASSISTANT | {"weight": 0.5, "loss": True}]
    path = tmp_path / "traces.jsonl"
    path.write_text(
        json.dumps(
            {"messages": messages, "system": "Rules", "Hint": "Tea", "tools": "A kettle", "x": None}
        )
    )
    assert read_traces(open_traces(path))[0].unused == (
        "hint",
        "tools",
        "a message's name",
        "a message's weight",
    )
