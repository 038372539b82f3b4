"""A card for Unsloth's real code: CPU tensors claim to be on cuda:0, and Triton interprets.

FAKE_CARD names a card of cards.py: t4 computes in fp16, and the others in bf16. With
FAKE_CARD_VLLM=1, Unsloth starts vLLM's CPU build and shares its weights. Nothing is compiled, no
CUDA graph is captured, and memory is not counted.
"""

import contextlib
import functools
import os
import sys
import types

from cards import CARDS

MEMORY = 16 * 2**30


def install():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.update(TORCHDYNAMO_DISABLE="1", UNSLOTH_COMPILE_DISABLE="1")
    os.environ.update(UNSLOTH_DECODE_CUDA_GRAPHS="0", UNSLOTH_TRITON_FAST_LAUNCH="0")
    _admit_bitsandbytes()  # before the card, so that it and vLLM load their CPU libraries
    if os.environ.get("FAKE_CARD_VLLM"):
        _admit_vllm()
    else:
        sys.modules["vllm"] = None
    import interpreter

    interpreter.install()
    install_for_torch()


def install_for_torch():
    """The card alone, for a process that uses neither Triton nor vLLM."""
    import bitsandbytes  # noqa: F401  (before the card, so that it loads its CPU library)

    _move_tensors()
    _multiply_in_fp32()
    _describe_card(os.environ["FAKE_CARD"])


def _admit_bitsandbytes():
    """Unsloth has kernels of its own for 4 bits, but wants to see those of the CUDA library."""
    from bitsandbytes.functional import lib

    def absent(*_):
        raise NotImplementedError("bitsandbytes' CUDA kernels need a card")

    absent.restype = None
    for kind in ("fp32", "fp16_nf4", "bf16_nf4", "fp32_nf4"):
        setattr(lib, f"cdequantize_blockwise_{kind}", absent)
    for kind in ("fp16", "bf16"):
        setattr(lib, f"cgemm_4bit_inference_naive_{kind}", absent)


def _admit_vllm():
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", DO_NOT_TRACK="1")
    os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    from vllm import LLM, _custom_ops
    from vllm.model_executor.layers import utils
    from vllm.platforms import current_platform

    import standby

    # Packed weights could not be shared. And Unsloth would load a second build of the kernels.
    _custom_ops._supports_onednn, utils.check_cpu_sgl_kernel = False, lambda *_: False
    sys.modules.setdefault("vllm._C", types.ModuleType("vllm._C"))
    type(current_platform).is_sleep_mode_available = lambda _: True
    start = LLM.__init__

    @functools.wraps(start)
    def start_eagerly(self, **options):
        # The CPU build cannot read a seeded request's prompt in chunks.
        options |= {
            "enforce_eager": True,
            "compilation_config": None,
            "max_num_batched_tokens": 2**17,
            "block_size": 32,  # its finest grain for the prefix cache; a card's is 16
        }
        if options.get("speculative_config"):
            _mend_draft_temperatures()
        start(self, **options)
        if options["enable_sleep_mode"]:
            standby.give_memory(self.llm_engine.model_executor.driver_worker.worker)

    LLM.__init__ = start_eagerly
    standby.install()


def _mend_draft_temperatures():
    """The CPU build writes them into an integer copy, and so checks drafts at a random one."""
    from vllm.v1.sample import rejection_sampler

    def expand(values, ends, _, replace_from=0, replace_to=0):
        counts = ends.diff(prepend=ends.new_zeros(1))
        return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)

    rejection_sampler.expand_batch_to_tokens = expand


def _move_tensors():
    import safetensors
    import safetensors.torch
    import torch
    import torch._dynamo
    import torch.nn.attention.flex_attention as flex
    import torch.utils._device

    card, real_device = torch.device("cuda:0"), torch._C.TensorBase.device.__get__

    def to_cpu(value):
        is_card = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
        return "cpu" if is_card else value

    def redirect(owner, name, index_at=None):
        """`index_at` is the position at which a bare number means a card."""
        real = getattr(owner, name)

        @functools.wraps(real, updated=())
        def call(*values, **named):
            values = [
                "cpu" if at == index_at and type(each) is int else to_cpu(each)
                for at, each in enumerate(values)
            ]
            named.pop("pin_memory", None)
            for key in {"device", "device_type"} & set(named):
                named[key] = "cpu" if type(named[key]) is int else to_cpu(named[key])
            return real(*values, **named)

        setattr(owner, name, call)

    # Cached now, with the real functions. Otherwise `with torch.device("meta")` would do nothing,
    # and transformers would leave RoPE's frequencies uninitialised.
    torch.utils._device._device_constructors()
    for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint"):
        redirect(torch, name)
        redirect(torch, f"{name}_like")
    for name in ("tensor", "as_tensor", "arange", "eye", "linspace", "randperm"):
        redirect(torch, name)
    for name in ("empty_strided", "scalar_tensor", "get_autocast_dtype"):
        redirect(torch, name)
    for name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
        redirect(torch.Tensor, name)
    redirect(torch.Tensor, "to", index_at=1)
    redirect(torch.autocast, "__init__")
    redirect(safetensors, "safe_open")
    redirect(safetensors.torch, "safe_open")
    torch.Tensor.is_cuda = property(lambda self: real_device(self).type == "cpu")
    torch.Tensor.device = property(lambda self: card if self.is_cuda else real_device(self))
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self, *_, **__: self
    torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.get_device = lambda _: 0
    flex._validate_device = lambda *_: None  # only the compiled form lacks a CPU backward pass

    is_on = torch.is_autocast_enabled
    torch.is_autocast_enabled = lambda device_type="cpu": is_on(to_cpu(device_type))
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype("cpu")
    torch.set_autocast_dtype("cpu", torch.float16)  # the default on a card

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return torch._C.Generator()

    class Numbered(type):
        """A CPU build of torch refuses `torch.device(0)`."""

        def __call__(cls, *values, **named):
            return card if values == (0,) else torch._C.device(*values, **named)

        def __instancecheck__(cls, value):
            return isinstance(value, torch._C.device)

    torch.Generator, torch.device = Generator, Numbered("device", (), {"__module__": "torch"})


def _multiply_in_fp32():
    """A card sums a 16-bit product in fp32 and rounds it once. So does a CPU, but very slowly.

    Only the plain case is changed. One that autograd records, that autocast would convert, or that
    mixes types goes to torch, so that its rules and its errors stay as they are.
    """
    import torch

    matmul, addmm_ = torch.matmul, torch.Tensor.addmm_

    def is_plain(*tensors):
        [dtype, *others] = {each.dtype for each in tensors if each is not None}
        is_recorded = torch.is_grad_enabled() and any(
            e is not None and e.requires_grad for e in tensors
        )
        is_converted = torch.is_autocast_enabled() and torch.get_autocast_dtype("cpu") != dtype
        return dtype in (torch.float16, torch.bfloat16) and not (
            others or is_recorded or is_converted
        )

    def quick_matmul(left, right, *, out=None):
        if not is_plain(left, right, out):
            return matmul(left, right, out=out)
        with torch.autocast("cpu", enabled=False):
            product = matmul(left.float(), right.float())
        return product.to(left.dtype) if out is None else out.resize_(product.shape).copy_(product)

    def quick_addmm_(total, left, right, **factors):
        if not is_plain(total, left, right):
            return addmm_(total, left, right, **factors)
        return total.copy_(addmm_(total.float(), left.float(), right.float(), **factors))

    torch.matmul, torch.Tensor.addmm_ = quick_matmul, quick_addmm_


def _describe_card(name):
    import torch
    from triton.backends.nvidia import driver

    class Device(contextlib.nullcontext):
        idx = 0

    class Stream(contextlib.nullcontext):
        cuda_stream, device = 0, torch.device("cuda:0")

        def __init__(self, *_, **__):
            super().__init__()

        def is_capturing(self):
            return False

        def __getattr__(self, _):
            return lambda *_, **__: self

    major, minor = CARDS[name].capability
    card = types.SimpleNamespace(
        name=f"Fake {name}", major=major, minor=minor, total_memory=MEMORY, multi_processor_count=40
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (major, minor),
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_arch_list": [f"sm_{each.architecture}" for each in CARDS.values()],
        "mem_get_info": (MEMORY - 2**28, MEMORY),
        "memory_stats": {},
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [],
        **dict.fromkeys(("current_stream", "default_stream"), Stream()),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
        **dict.fromkeys(("_lazy_init", "init", "set_device", "synchronize", "empty_cache")),
        **dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")),
        **dict.fromkeys(("reset_peak_memory_stats", "ipc_collect")),
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, lambda *_, _answer=answer, **__: _answer)
    torch.cuda.is_bf16_supported = lambda including_emulation=True: major >= 8
    torch.cuda.device = Device
    torch.cuda.stream = torch.cuda.Stream = torch.cuda.Event = Stream
    for function in set(torch.accelerator.__all__) & set(dir(torch.cuda)):
        setattr(torch.accelerator, function, getattr(torch.cuda, function))
    torch.accelerator.current_accelerator = lambda *_, **__: torch._C.device("cuda")
    torch.accelerator.current_device_index = torch.accelerator.set_device_index = lambda *_: 0
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch.version.cuda = "13.0"
    driver.libcuda_dirs = lambda: []  # or Unsloth, missing the driver, runs ldconfig

    def no_driver(_):
        raise RuntimeError("the fake card has no driver")

    # Or Triton would run the C compiler again and again to find that out.
    driver.CudaUtils.__init__ = no_driver
