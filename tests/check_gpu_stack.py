"""Our calls against the real vLLM and Unsloth, with no GPU: bash run.sh check-gpu-stack

run.sh has installed requirements.txt by now, which shows that it resolves.
"""

import ast
import inspect
import os
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec, patch

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR")

from vllm import LLM, SamplingParams
from vllm.config import ModelConfig
from vllm.inputs import TokensPrompt
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput

from helpers import settings_for
from playtune.backends.gpu import load_with_unsloth
from playtune.backends.gpu_samplers import VllmSampler
from playtune.model.rows import Request


def parameters(package, file, function):
    """From the source, since Unsloth's GPU modules cannot be imported without a driver."""
    tree = ast.parse(distribution(package).locate_file(f"{package}/{file}").read_text())
    found = next(n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == function)
    return {argument.arg for argument in found.args.args}


def check_sampler(standby):
    assert "enable_sleep_mode" in inspect.signature(ModelConfig).parameters
    engine = create_autospec(LLM, instance=True)  # refuses any call that the real class would
    engine.llm_engine = MagicMock()
    engine.llm_engine.vllm_config.model_config.enable_sleep_mode = standby
    logprobs = [{7: Logprob(-1.5)}, {2: Logprob(-0.5)}]
    answer = CompletionOutput(0, "", [7, 2], cumulative_logprob=-2.0, logprobs=logprobs)
    engine.generate.return_value = [RequestOutput("0", None, [5, 6], None, [answer], True)]
    model = MagicMock(vllm_engine=engine, fast_generate=engine.generate)
    sampler = VllmSampler(model, SimpleNamespace(stop_ids={2}), Path("unused"))
    for temperature in (0.0, 1.0):
        with sampler.awake():
            answers = sampler.sample([Request((5, 6), seed=3)], temperature, 400)
        assert answers == [((7, 2), (-1.5, -0.5))]
        call = engine.generate.call_args
        assert call.args == ([TokensPrompt(prompt_token_ids=[5, 6])],)
        assert call.args[0][0].keys() <= TokensPrompt.__required_keys__
        [sampling] = call.kwargs["sampling_params"]
        assert isinstance(sampling, SamplingParams)
        assert (sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (0, 1, 1)
        sampling._validate_logprobs(MagicMock(max_logprobs=0))  # the limit that Unsloth sets
        assert call.kwargs["lora_request"] is model.load_lora.return_value
    known = parameters("unsloth_zoo", "vllm_utils.py", "load_lora")
    assert model.load_lora.call_args.kwargs.keys() <= known


def check_loader():
    loader = MagicMock()
    loader.from_pretrained.return_value = MagicMock(), MagicMock()
    with patch.dict("sys.modules", unsloth=SimpleNamespace(FastLanguageModel=loader)):
        load_with_unsloth(settings_for("l40s", model=str(Path(__file__).parent)), vllm=True)
    for file, function in (("loader.py", "from_pretrained"), ("llama.py", "get_peft_model")):
        given = getattr(loader, function).call_args.kwargs.keys()
        assert given <= parameters("unsloth", f"models/{file}", function), function


if __name__ == "__main__":
    assert "cpu" not in distribution("torch").version
    check_sampler(standby=True)
    check_sampler(standby=False)
    check_loader()
    from trl import GRPOTrainer  # it imports from vLLM, and fails on a release that it cannot use

    print(f"requirements.txt resolves, {GRPOTrainer.__name__} imports, and our calls fit.")
