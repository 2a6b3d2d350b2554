"""The finetune recipe."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from onward import Compute, Context, Objective, Predict, Review, Trainer, UsageError, Validate
from onward.extras import keeps_warnings, require
from onward.recipes.checks import require_below_one, require_not_negative, require_positive
from onward.recipes.finetune.adapters import add_stored_adapters, rank_of, with_adapter, with_lora
from onward.recipes.finetune.batches import batches
from onward.recipes.finetune.examples import Examples
from onward.recipes.finetune.generation import Generator
from onward.recipes.finetune.loss import NextTokenLoss
from onward.recipes.finetune.model import (
    adapter_config,
    load_model,
    load_tokenizer,
    model_source,
    require_packing,
    stop_tokens_of,
    widen_with_checkpoint,
)
from onward.recipes.finetune.optimization import adamw, in_units, schedule_of
from onward.recipes.finetune.sets import Sets
from onward.recipes.finetune.sources import Data
from onward.recipes.finetune.summary import DataSummary, summary_of
from onward.recipes.finetune.tokens import Encoder
from onward.recipes.reading import read_text


@keeps_warnings
def finetune(
    model: str,
    data: Data,
    *,
    columns: dict[str, str | None] | None = None,
    skip_bad_rows: bool | None = None,
    lora: int = 0,
    qlora: bool | None = None,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["linear", "cosine", "constant"] | None = None,
    warmup: str | None = None,
    clip: float | None = None,
    batch_size: int = 4,
    accumulate: int = 1,
    length: int | None = None,
    pack: bool = False,
    precision: Literal["bf16", "fp16", "fp32"] | None = None,
    recompute: bool = False,
    shard: bool = False,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: list[str] | str | None = None,
    router_loss: float | None = None,
    weight_decay: float = 0.0,
    seed: int = 0,
    val_share: float = 0.05,
    val_data: Data | None = None,
    test_data: Data | None = None,
    validate_every: str = "500 steps or 1 epoch",
    chat: bool | None = None,
    chat_template: Path | None = None,
    template_args: dict[str, Any] | None = None,
    date: str | None = None,
    new_tokens: int = 64,
    temperature: float = 0.0,
    deterministic: bool = True,
    save_every: str | None = None,
    device: str = "auto",
) -> Trainer:
    """Returns a trainer that fine-tunes a pretrained causal language model, with LoRA or in full.

    Args:
        model: A model's name on the Hugging Face Hub, or a folder that save_pretrained has written. A LoRA
            adapter is trained further, on the base that it names.
        data: A file of JSON, JSONL, Parquet, CSV or plain text, a folder, a glob, a list of files, or a name on the
            Hub. Rows have text, or prompt and completion, or a chat in the layout of OpenAI, ShareGPT or Alpaca.
        columns: The data's own names for the keys of a row, such as {instruction: question, output: answer}. A key
            with null is ignored.
        skip_bad_rows: Leave out the rows that are broken or too long, in place of refusing the data.
        lora: The rank of LoRA's adapters, such as 8. With 0, all weights are trained.
        qlora: Keep the frozen linear layers in 4 bits (NF4), through bitsandbytes.
        epochs: Passes over the data, such as 3 or 0.5.
        steps: Optimizer updates, in place of epochs.
        lr: AdamW's peak learning rate. By default 0.0002 with LoRA, and 0.00002 without.
        schedule: How the learning rate falls to 0 after the warm-up, if it does. By default in a line.
        warmup: How long the learning rate rises, from a tenth, such as 100 steps. By default 5 % of the run.
        clip: The largest norm of the gradient. By default 1; with 0, it is not clipped.
        batch_size: Sequences to a batch.
        accumulate: Gradient accumulation: the number of batches in each optimizer step.
        length: The most tokens in a sequence. A longer answer is cut. By default 512, or enough for the longest
            prompt with its answer, up to 4096 and the model's own limit; nothing is cut then.
        pack: Sequence packing: fill each sequence with several rows, which cannot attend to each other.
        precision: Mixed precision (AMP). With LoRA, the frozen weights are also kept in it. By default there is
            none, and frozen weights that were saved in bf16 stay so.
        recompute: Activation checkpointing, or gradient checkpointing, which saves memory for another forward pass.
        shard: With several processes, spread the weights and the optimizer's state over them (FSDP2).
        lora_alpha: The adapters are scaled by this over the rank. By default twice the rank.
        lora_dropout: The dropout on the adapters' inputs.
        lora_targets: The layers that get adapters, such as q_proj,v_proj. By default the linear ones that text passes
            through, but not the head.
        router_loss: The weight of the load-balancing loss in a mixture of experts. By default that in the model's
            config, if it sets output_router_logits.
        weight_decay: AdamW's weight decay, on the matrices.
        seed: The random seed of the adapters' first weights, the data order, dropout and sampling.
        val_share: The share of the tokens to validate on, at most 250,000 of them. With 0, there is no validation.
        val_data: Data to validate on, in place of that share. Of a folder or a name, its validation split.
        test_data: Data on which the best checkpoint is scored. Of a folder or a name, its test split.
        validate_every: When to validate, beside at the start and the end.
        chat: Whether a prompt to continue is a user's message in a chat. By default if the data has messages.
        chat_template: A Jinja file to write chats with, in place of the model's own template. It is exported too.
        template_args: Arguments for the chat template, such as {enable_thinking: false}.
        date: The day for a chat template that writes the date, as 2026-07-26. By default that of the run's first start.
        new_tokens: The most tokens to generate for a prompt.
        temperature: Of generation. At 0, each token is the likeliest one.
        deterministic: Use deterministic kernels on CUDA, which exact resuming needs.
        save_every: The interval between checkpoints; by default as short as is cheap. A new best is saved too.
        device: auto, cpu, cuda or mps.
    """
    require_positive(epochs=epochs, steps=steps, lr=lr, batch_size=batch_size, accumulate=accumulate, length=length)
    require_positive(lora_alpha=lora_alpha, new_tokens=new_tokens)
    require_not_negative(lora=lora, lora_dropout=lora_dropout, weight_decay=weight_decay, temperature=temperature)
    require_not_negative(val_share=val_share, clip=clip, router_loss=router_loss)
    require_below_one(val_share=val_share, lora_dropout=lora_dropout)
    if qlora and shard:
        raise UsageError("weights in 4 bits cannot be sharded; leave out qlora or shard")
    rates = schedule_of(schedule or "linear", "5 %" if warmup is None else str(warmup))
    require("the finetune recipe", "transformers", "jinja2", extra="finetune")
    source = model_source(model)
    adapter = adapter_config(source)
    lora = rank_of(adapter, lora, lora_alpha, lora_targets)
    if not lora and (lora_alpha or lora_dropout or lora_targets or qlora):
        raise UsageError(
            "qlora, lora_alpha, lora_dropout and lora_targets are for LoRA; set lora to a rank too, such as 8"
        )
    if lora:
        require("LoRA", "peft", extra="finetune")
    mixed = None if precision == "fp32" else precision
    compute = Compute(device, mixed, shard=shard, recompute=recompute, deterministic=None if deterministic else False)

    tokenizer, limit, embedded = load_tokenizer(source)
    if length and limit and length > limit:
        raise UsageError(f"length is {length}, but {model} has only {limit} positions")
    if chat_template is not None:
        tokenizer.chat_template = read_text(Path(chat_template))
    encoder = Encoder(tokenizer, stop_tokens_of(source), template_args, embedded)
    sets = Sets(
        data={"train": data, "validation": val_data, "test": test_data},
        encoder=encoder,
        own_encoder=lambda: Encoder(load_tokenizer(source)[0]),
        template_file=None if chat_template is None else str(chat_template),
        columns=columns or {},
        length=length,
        limit=limit,
        val_share=val_share,
        date=date,
        skips=bool(skip_bad_rows),
    )
    # A new run reads its data before the weights, which may take minutes. Stored settings need no data.
    if length is None or chat is None:
        sets.check()
    first_length, chat = sets.row_length(), sets.has_chats() if chat is None else chat
    if chat:
        encoder.template.ensure()
    summary = DataSummary()

    def trained() -> DataLoader[Any]:
        examples, validated = sets.training()
        summary.text = summary_of(examples, validated, encoder)
        return batches(examples, encoder, sets.row_length(), batch_size, pack=pack, shuffle=True)

    def scored(examples: Examples) -> DataLoader[Any]:
        return batches(examples, encoder, sets.row_length(), batch_size, pack=False, shuffle=False)

    def prompts(path: Path) -> list[dict[str, Any]]:
        return generator.prompts(sets.prompts(path))

    torch.manual_seed(seed)
    network = load_model(source, precision, frozen=bool(lora), in_4_bits=bool(qlora))
    if pack:
        require_packing(network, source)
    loss = NextTokenLoss.of(network, router_loss)
    if lora:
        torch.manual_seed(seed)
        if adapter:
            network = with_adapter(network, source, lora_dropout)
        else:
            network = with_lora(network, lora, lora_alpha, lora_dropout, lora_targets)
        if precision is None:
            network.register_load_state_dict_pre_hook(widen_with_checkpoint)
    network.train()
    network.tokenizer = tokenizer  # for onward.load, and for an export as pretrained
    generator = Generator(encoder, limit, chat, new_tokens, temperature)
    generator.share_stops(network)

    def when_rebuilt() -> None:
        sets.recall_template()
        generator.share_stops(network)

    def review(network: Any, batch: dict[str, Any], ctx: Context) -> Review:
        result = loss(network, batch)
        # Sharded processes would wait for each other, as each generated another number of tokens.
        if ctx.snapshot and not ctx.training and not (shard and compute.processes > 1):
            result.media = {"sample": generator.sample(network, batch)}
        return result

    optimizer = adamw(network, lr or (2e-4 if lora else 2e-5), weight_decay)
    validate = Validate(lambda: scored(sets.validation()), every=in_units(validate_every), before_training=True)
    trainer = Trainer(
        network,
        Objective(review, optimizer, clip=1.0 if clip is None else clip or None, schedule=rates),
        trained,
        until=f"{epochs} epochs" if steps is None else f"{steps} steps",
        validate=validate if val_share or val_data else None,
        test=None if test_data is None else lambda: scored(sets.unseen("test")),
        predict=Predict(generator.predict, ids="prompt", data=prompts, writer=generator.write),
        hooks=[summary],
        accumulate=accumulate,
        seed=seed,
        log_every=10,
        save_every=save_every and in_units(save_every),
        compute=compute,
    )
    trainer.derived = {"model": source, "length": first_length, "chat": chat}
    sets.hand_over(trainer.remembered)
    trainer.remembered.when_rebuilt = when_rebuilt
    if lora:
        trainer.remembered.shape_model = partial(add_stored_adapters, network, optimizer, lora_dropout)
    return trainer
