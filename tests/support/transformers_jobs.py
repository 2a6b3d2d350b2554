"""Real trainers of transformers, TRL and sentence-transformers, on tiny models.

Each is made by a function of a folder, the dropout rate, and any `TrainingArguments` that are to differ.
"""

import os
import signal

import datasets
import numpy as np
import torch
import transformers
from transformers import AutoTokenizer, LlamaForCausalLM, TrainerCallback

from tests.support import Crash
from tests.support.language_models import WORDS, save_tokenizer

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
datasets.disable_progress_bars()
transformers.utils.logging.disable_progress_bar()

SIZES = {
    "vocab_size": 260,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PAIRS = [(f"{first} {second}", second * (1 + len(first) % 3)) for first in WORDS[:5] for second in WORDS[5:]][:14]


class StopAt(TrainerCallback):
    """Fails, or sends this process a signal, as the step after `step` begins."""

    def __init__(self, step, number=None):
        self.step, self.number = step, number

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            if self.number is None:
                raise Crash
            os.kill(os.getpid(), signal.Signals(self.number))


def arguments(kind, folder, output=None, **changes):
    """14 samples make 5 batches and 3 steps, of which the last is short."""
    common = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "warmup_steps": 1,
        "weight_decay": 0.1,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(str(output or folder / "output"), **common | changes)


def tokenizer(folder):
    save_tokenizer(folder / "tokenizer", chat=False)
    return AutoTokenizer.from_pretrained(folder / "tokenizer", pad_token="<turn>")


def sets(rows):
    return {"train_dataset": datasets.Dataset.from_list(rows), "eval_dataset": datasets.Dataset.from_list(rows[:5])}


def bert_config(dropout):
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertConfig(**SIZES, **rates, max_position_embeddings=32, pad_token_id=2)


def llama(dropout, kind=LlamaForCausalLM, **changes):
    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 2}
    return kind(transformers.LlamaConfig(**SIZES, **tokens, attention_dropout=dropout, **changes))


def accuracy(prediction):
    return {"accuracy": np.mean(prediction.predictions.argmax(1) == prediction.label_ids)}


def mean_token(prediction):
    return {"mean_token": prediction.predictions.mean()}


def classification(folder, dropout=0.0, *, kind=transformers.Trainer, given=None, **changes):
    tokens = tokenizer(folder)
    rows = [{"input_ids": tokens(text).input_ids, "label": len(text) % 2, "text": text} for text, _ in PAIRS]
    parts = {"model": transformers.BertForSequenceClassification(bert_config(dropout)), **sets(rows)}
    return kind(
        args=arguments(transformers.TrainingArguments, folder, **changes),
        processing_class=tokens,
        compute_metrics=accuracy,
        **parts | (given(parts) if given else {}),
    )


def _generating(folder, model, rows, collator, changes):
    options = {"predict_with_generate": True, "generation_max_length": 4} | changes
    args = arguments(transformers.Seq2SeqTrainingArguments, folder, **options)
    return transformers.Seq2SeqTrainer(model, args, collator, **sets(rows), compute_metrics=mean_token)


def seq2seq(folder, dropout=0.0, **changes):
    tokens = tokenizer(folder)
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 260}
    config = transformers.T5Config(**sizes, dropout_rate=dropout, pad_token_id=2, decoder_start_token_id=2)
    model = transformers.T5ForConditionalGeneration(config)
    rows = [{"input_ids": tokens(text).input_ids, "labels": tokens(answer).input_ids} for text, answer in PAIRS]
    collator = transformers.DataCollatorForSeq2Seq(tokens, model)
    return _generating(folder, model, rows, collator, {"optim": "adafactor", "label_smoothing_factor": 0.1} | changes)


def whisper(folder, dropout=0.0, **changes):
    """SpecAugment draws from NumPy."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "num_mel_bins": 4, "d_model": 8, "max_source_positions": 8, "max_target_positions": 8}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    augmented = {"apply_spec_augment": dropout > 0, "mask_time_prob": 0.3, "mask_time_length": 2}
    config = transformers.WhisperConfig(**sizes, **tokens, **augmented, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config)
    rows = [{"input_features": torch.randn(4, 16), "labels": torch.randint(3, 20, (3,))} for _ in range(14)]
    return _generating(folder, model, rows, None, changes)


def lora(folder, dropout=0.0, **changes):
    """Its texts differ in length, so accumulation has to weight them by their tokens."""
    import peft

    tokens = tokenizer(folder)
    config = peft.LoraConfig(r=2, lora_dropout=dropout, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(llama(0.0), config)
    rows = [{"input_ids": tokens(text + answer).input_ids} for text, answer in PAIRS]
    args = arguments(transformers.TrainingArguments, folder, **{"activation_checkpointing": True} | changes)
    return transformers.Trainer(model, args, transformers.DataCollatorForLanguageModeling(tokens, False), **sets(rows))


def sft(folder, dropout=0.0, **changes):
    import trl

    rows = [{"prompt": text, "completion": f" {answer}"} for text, answer in PAIRS]
    args = arguments(trl.SFTConfig, folder, **{"neftune_noise_alpha": 5.0 if dropout else None} | changes)
    return trl.SFTTrainer(llama(dropout), args, **sets(rows), processing_class=tokenizer(folder))


def _preferences():
    return sets([{"prompt": text, "chosen": f" {answer}", "rejected": " no"} for text, answer in PAIRS])


def dpo(folder, dropout=0.0, **changes):
    """A callback moves the reference model towards the policy."""
    import trl

    options = {"disable_dropout": False, "sync_ref_model": True, "ref_model_sync_steps": 2} | changes
    args = arguments(trl.DPOConfig, folder, **options)
    return trl.DPOTrainer(llama(dropout), llama(0.0), args, **_preferences(), processing_class=tokenizer(folder))


def reward(folder, dropout=0.0, **changes):
    import trl

    model = llama(dropout, transformers.LlamaForSequenceClassification, num_labels=1)
    args = arguments(trl.RewardConfig, folder, **{"disable_dropout": False} | changes)
    return trl.RewardTrainer(model, args, **_preferences(), processing_class=tokenizer(folder))


def _vowels(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def grpo(folder, dropout=0.0, **changes):
    """It samples once for two steps, so every other checkpoint lies among completions that it holds."""
    import trl

    options = {"num_generations": 3, "max_completion_length": 3, "num_iterations": 2, "eval_strategy": "no"}
    args = arguments(trl.GRPOConfig, folder, **options | changes)
    prompts = datasets.Dataset.from_list([{"prompt": text} for text, _ in PAIRS[:4]])
    return trl.GRPOTrainer(llama(dropout), _vowels, args, prompts, processing_class=tokenizer(folder))


def sentences(folder, dropout=0.0, **changes):
    """Its loss has weights of its own, and its batch sampler shuffles by a generator."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    transformers.BertModel(bert_config(dropout)).save_pretrained(folder / "bert")
    tokenizer(folder).save_pretrained(folder / "bert")
    model = st.SentenceTransformer(str(folder / "bert"), device="cpu", local_files_only=True)
    rows = [{"first": text, "second": answer, "label": len(text) % 2} for text, answer in PAIRS]
    args = arguments(st.SentenceTransformerTrainingArguments, folder, **{"batch_sampler": "no_duplicates"} | changes)
    evaluator = EmbeddingSimilarityEvaluator(*map(list, zip(*PAIRS[:4], strict=True)), [0.1, 0.9, 0.5, 0.3])
    return st.SentenceTransformerTrainer(model, args, **sets(rows), loss=SoftmaxLoss(model, 16, 2), evaluator=evaluator)
