"""Tokens a second, peak memory and MFU, against torch's own count of operations and the clock."""

from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from onward.metrics import throughput
from onward.metrics.names import FIGURES
from tests.support import CPU, classifier, lines, network, tensorboard_events
from tests.support.sharding_jobs import Transformer, language_job, sentences, small_llama


def windows(run_dir):
    return [line for line in lines(run_dir, name="timings.jsonl") if "event" not in line]


def test_the_estimate_of_operations_agrees_with_torchs_count():
    model, words = (
        small_llama(tie_word_embeddings=True, attn_implementation="eager"),
        torch.ones(3, 7, dtype=torch.long),
    )
    with FlopCounterMode(display=False) as counter:
        model(words).logits.sum().backward()
    assert throughput.flops_per_token(model, 7) * 21 == pytest.approx(counter.get_total_flops(), rel=0.05)
    assert throughput.flops_per_token(network(), 7) is None


def test_each_window_has_its_own_figures_also_after_a_restart(run_dir, monkeypatch):
    monkeypatch.setattr(throughput, "peak_flops", lambda device: 1e4)
    for until in ("2 steps", "4 steps"):
        model = Transformer()
        language_job(model, CPU, until=until).fit(run_dir)
    for line, batch in zip(windows(run_dir), sentences()[:4], strict=True):
        tokens = (batch[:, 1:] > 0).sum().item()
        assert line["tokens_per_second"] == pytest.approx(line["samples_per_second"] * tokens / 2, abs=0.5)
        flops = throughput.flops_per_token(model, tokens / 2)
        assert line["mfu"] == pytest.approx(line["tokens_per_second"] * flops / 1e4, abs=0.1)
    assert {f"timings/{name}" for name in FIGURES} <= set(tensorboard_events(run_dir).Tags()["tensors"])


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_without_tokens_there_is_only_the_memory(run_dir):
    classifier("3 steps").fit(run_dir)
    (line,) = windows(run_dir)
    assert line.keys() & set(FIGURES) == {"peak_memory_gib"}
    status = dict(each.split(":", 1) for each in Path("/proc/self/status").read_text().splitlines())
    assert line["peak_memory_gib"] == pytest.approx(int(status["VmHWM"].split()[0]) / 2**20, rel=0.2)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_peak_is_known_only_for_the_very_device(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert throughput.peak_flops(torch.device("cuda:0")) == peak
