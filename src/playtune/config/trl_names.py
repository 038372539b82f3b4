"""Maps options of TRL, PEFT and Unsloth to playtune's settings, for hints in error messages."""

_OF_ANY_STAGE = {
    "max_steps": "steps",
    "num_train_epochs": "steps",
    "lr_scheduler_type": "schedule",
    "warmup_ratio": "warmup_steps",
}
_OF_GRPO = {
    "beta": "kl_weight",
    "optim": "optimizer",
    "adam_beta1": "momentum",
    "sync_ref_model": "kl_renew_every",
    "ref_model_sync_steps": "kl_renew_every",
    "num_generations": "group_size",
    "generation_batch_size": "groups",
    "per_device_train_batch_size": "groups",
    "gradient_accumulation_steps": "groups",
    "num_iterations": "updates_per_rollout",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "scale_rewards": "advantage_scale",
    "mask_truncated_completions": "mask_truncated",
    "entropy_coef": "entropy_weight",
    "vllm_importance_sampling_correction": "importance_cap",
    "vllm_importance_sampling_clip_max": "importance_cap",
    "vllm_importance_sampling_cap": "importance_cap",
    "reward_funcs": "rewards",
    "reward_weights": "rewards",
    "eval_steps": "eval_every",
}
_OF_SUPERVISED = {
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
}
OF_STAGES = {
    "grpo": _OF_ANY_STAGE | _OF_GRPO,
    "sft": _OF_ANY_STAGE | _OF_SUPERVISED | {"train_dataset": "traces"},
    "distill": _OF_ANY_STAGE | _OF_SUPERVISED | {"eval_steps": "eval_every"},
}
OF_THE_RUN = {
    "max_completion_length": "max_answer_tokens",
    "max_prompt_length": "context",
    "max_length": "context",
    "max_seq_length": "context",
    "chat_template_kwargs": "thinking",
    "model_name": "model",
    "r": "lora_rank",
    "lora_r": "lora_rank",
    "use_vllm": "sampler",
    "fast_inference": "sampler",
    "save_steps": "checkpoint_every",
    "save_total_limit": "keep_checkpoints",
    "load_best_model_at_end": "final_adapter",
}
WITHOUT_A_SETTING = {
    name: reason
    for names, reason in {
        "output_dir": "Name the run directory with --out, or out= in Python",
        "resume_from_checkpoint": "Pass --resume, or resume=True in Python",
        "top_p top_k min_p repetition_penalty": "Sampling is set by the temperature alone",
        "loss_type importance_sampling_level": "GRPO always uses DAPO's token-level loss",
        "weight_decay adam_beta2": "There is no weight decay, and AdamW uses its usual betas",
        "target_modules lora_dropout": "LoRA is on all seven projections, without dropout",
        "max_tool_calling_iterations": "Set max_tool_calls on the DatasetGame",
        "logging_steps log_completions": "Every step is logged, with some of its completions",
    }.items()
    for name in names.split()
}


def pointer(name: str, kinds: dict[str, str]) -> str | None:
    """Return a hint on what to use in place of the option `name`, or None if there is none.

    `kinds` maps the key prefix of each stage that may be meant, such as "grpo.", to its kind.
    """
    if name in WITHOUT_A_SETTING:
        return f"{WITHOUT_A_SETTING[name]}."
    of_stages = (
        prefix + OF_STAGES[kind][name] for prefix, kind in kinds.items() if name in OF_STAGES[kind]
    )
    setting = f"the run's {OF_THE_RUN[name]}" if name in OF_THE_RUN else " or ".join(of_stages)
    return f"Use {setting} in its place." if setting else None
