"""What the `TrainingArguments` mean to a run: which are refused, and which a resumed run must share.

All others are the trainer's to honour, as it still builds the data, the optimizer and the schedule, takes each step and
evaluates.
"""

import inspect
from typing import Any

from onward.api import UsageError
from onward.integrations.transformers.patching import base_class, overrides

# The parts of transformers' loop that are replaced, and those that are called and are new in 5.
_REPLACED = ("_inner_training_loop", "_run_epoch")
_CALLED = ("_init_training_state", "_prepare_for_training", "_clip_grad_norm", "_get_grad_norm", "_finalize_training")

# These say where and how fast a run is carried out, or what it shows, and may differ at its next start.
_FREE_PREFIXES = ("hub_", "log_", "logging_", "trackio_", "save_", "ddp_", "do_", "dataloader_", "torch_compile")
_FREE = {
    *("output_dir", "run_name", "project", "report_to", "push_to_hub", "disable_tqdm", "debug", "skip_memory_metrics"),
    *("local_rank", "use_cpu", "torch_empty_cache_steps", "eval_accumulation_steps", "enable_jit_checkpoint"),
    *("resume_from_checkpoint", "ignore_data_skip", "restore_callback_states_from_checkpoint", "dataset_num_proc"),
    *("activation_checkpointing", "activation_checkpointing_kwargs", "activation_offloading"),
    *("gradient_checkpointing", "gradient_checkpointing_kwargs", "load_best_model_at_end"),
}


def refuse_what_is_not_honoured(trainer: Any) -> None:
    base = base_class()
    if base is None or not isinstance(trainer, base):
        raise UsageError(f"from_transformers takes a transformers.Trainer, and not a {type(trainer).__name__}")
    if not all(hasattr(base, method) for method in (*_REPLACED, *_CALLED)):
        raise UsageError(
            "from_transformers needs another transformers: pip install '.[transformers]' in a clone of onward"
        )
    args, title = trainer.args, type(trainer).__name__
    own_loop = "keep that loop, and put it into an onward.Run"
    whole_model = "leave it out, and start the script with torchrun for DDP"
    cures = {f"{title}'s own {method}": own_loop for method in _REPLACED if overrides(trainer, method)}
    if overrides(trainer, "train") and "train" not in inspect.unwrap(trainer.train).__code__.co_names:
        cures[f"{title}'s own train, which does not call that of Trainer"] = own_loop
    unfit = [
        (trainer.is_deepspeed_enabled, "deepspeed", whole_model),
        (trainer.is_fsdp_enabled or args.fsdp, "fsdp", whole_model),
        (args.parallelism_config is not None, "parallelism_config", whole_model),
        (trainer.is_distributed_loading_by_transformers, "a model that was sharded as it was loaded", whole_model),
        (args.device.type == "xla", "an XLA device", "train on GPUs"),
        (
            args.n_gpu > 1,
            f"DataParallel over {args.n_gpu} GPUs",
            "start the script with torchrun, or choose one with CUDA_VISIBLE_DEVICES",
        ),
        (args.auto_find_batch_size, "auto_find_batch_size", "set per_device_train_batch_size to a size that fits"),
        (
            (optim := getattr(args.optim, "value", args.optim)).endswith("_layerwise"),
            f"optim={optim!r}, whose state no checkpoint can hold",
            f"use {optim.removesuffix('_layerwise')!r}",
        ),
        (
            isinstance(args.resume_from_checkpoint, str),
            "resume_from_checkpoint",
            "a run resumes from its own folder; to begin with that checkpoint's weights, load the model from it",
        ),
    ]
    cures |= {name: cure for applies, name, cure in unfit if applies}
    if cures:
        listed = ", nor ".join(f"{name} ({cure})" for name, cure in cures.items())
        raise UsageError(f"from_transformers cannot honour {listed}")


def settings_of(trainer: Any) -> dict[str, Any]:
    """Gives the arguments that change what is learnt, a subclass's among them."""
    return {
        name: value
        for name, value in trainer.args.to_dict().items()
        if name == "dataloader_drop_last" or not (name in _FREE or name.startswith(_FREE_PREFIXES))
    }


def plans_ahead(trainer: Any) -> bool:
    """Tells whether the schedule depends on the number of steps, so that a higher limit makes it another."""
    args = trainer.args
    is_open_ended = args.lr_scheduler_type in ("constant", "constant_with_warmup") and not 0 < args.warmup_steps < 1
    return overrides(trainer, "create_scheduler") or (trainer._created_lr_scheduler and not is_open_ended)


def monitor_of(trainer: Any) -> dict[str, Any]:
    """Gives the run's `monitor` and `mode`. By default it ranks by any evaluation's loss, if there is one."""
    args = trainer.args
    if args.eval_strategy == "no":
        return {}
    if (name := args.metric_for_best_model) is not None:
        return {"monitor": f"val/{name.removeprefix('eval_')}", "mode": "max" if args.greater_is_better else "min"}
    return {"monitor": "val/loss"} if args.eval_on_start and not isinstance(trainer.eval_dataset, dict) else {}
