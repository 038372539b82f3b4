"""GGUF export. Converting needs llama.cpp and a real model: see tests/manual/gguf_export.py."""

import json
import re
from copy import deepcopy

import pytest
from trl import chat_template_utils as templates

from helpers import run_cli, settings_for
from playtune.models.chat import Chat
from playtune.pipeline.gguf import modelfile


@pytest.mark.parametrize(
    ("thinking", "header"), [(False, "<think>\n\n</think>\n\n"), (True, "")], ids=["off", "on"]
)
def test_the_modelfile_has_the_pieces_of_qwen3s_template(chat, thinking, header):
    tokenizer = deepcopy(chat.tokenizer)
    tokenizer.chat_template = templates.qwen3_chat_template
    text = modelfile(Chat(tokenizer, thinking=thinking), settings_for())
    pieces = [json.loads(each) for each in re.findall(r'\{\{ ("[^"]*") \}\}', text)]
    user, assistant = "<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
    opening = ["<|im_start|>system\n", assistant, "<|im_start|>user\n"]
    assert pieces == [*opening, user, user, assistant + header]
    assert 'PARAMETER stop "<|im_end|>"\n' in text


def test_a_missing_or_failing_converter_leaves_the_run_as_it_was(smoke_run, tmp_path, capsys):
    before = sorted(smoke_run.iterdir())
    command = ["export", smoke_run, "--format", "gguf", "--llama-cpp", tmp_path]
    assert run_cli(*command) == 2 and "git clone" in capsys.readouterr().err
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('unknown tokenizer')")
    assert run_cli(*command) == 2 and "unknown tokenizer" in capsys.readouterr().err
    assert sorted(smoke_run.iterdir()) == before
