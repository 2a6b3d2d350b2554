"""Which validations were best, and how long ago the last improvement was."""

import math
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from typing import Any

from onward.base.errors import UsageError

_LOWER = {
    *("loss", "losses", "error", "errors", "err", "wer", "cer", "per", "der", "eer", "ser", "ter", "nll"),
    *("mae", "mse", "rmse", "mape", "smape", "msle", "perplexity", "ppl", "bits", "bpc", "bpb", "fid", "ece"),
}
_HIGHER = {
    *("accuracy", "acc", "f1", "fscore", "auc", "auroc", "auprc", "ap", "map", "precision", "recall", "r2"),
    *("iou", "miou", "dice", "bleu", "rouge", "psnr", "ssim", "snr", "sdr", "sisdr", "pesq", "stoi", "mcc"),
}
# These decide only where none of the above stands, as they may also say what is measured: `reward_acc`, `distance_mae`.
_ALSO_LOWER = {"distance", "regret", "rtf", "wil", "kid", "fad", "fvd", "lpips", "mcd", "epe", "brier", "crps", "mase"}
_ALSO_HIGHER = {
    *("rougel", "sacrebleu", "chrf", "meteor", "cider", "bertscore", "bleurt", "comet", "sari", "fmeasure", "fbeta"),
    *("exact", "em", "pass", "accuracies", "correlation", "corr", "matthews", "pearson", "pearsonr", "spearman"),
    *("spearmanr", "kappa", "jaccard", "sensitivity", "specificity", "ndcg", "mrr", "hit", "hits", "reward", "return"),
    *("success", "win"),
}
_NO_LEVEL = {"std", "var", "variance", "gap", "penalty", "length", "len", "time", "seconds", "rejected", "failures"}


def is_score(metric: str) -> bool:
    """Tells whether a name has a word, such as "loss" or "ssim", for how well a model does."""
    return not (_LOWER | _HIGHER).isdisjoint(set(re.split(r"[^a-z0-9]+", metric.lower())) - {"per", "bits"})


def direction(metric: str) -> str:
    """Whether to seek the "min" or the "max" of a metric, by whole words: `acc_error` is an error."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", metric).lower().split("/")
    names = [re.split(r"[^a-z0-9]+", part) for part in (["loss"] if "loss" in parts else reversed(parts))]
    if mode := _told_by(names, _LOWER, _HIGHER):  # "loss/snr" is a term of the loss
        return mode
    names = [[word if word in _HIGHER else word.rstrip("0123456789") for word in words] for words in names]  # rouge1
    is_level = all(map(_NO_LEVEL.isdisjoint, names)) and not is_score(metric)
    if is_level and (mode := _told_by(names, _LOWER | _ALSO_LOWER, _HIGHER | _ALSO_HIGHER)):
        return mode
    close = get_close_matches(parts[-1], sorted(_LOWER | _HIGHER), n=1, cutoff=0.8)
    raise UsageError(
        f"monitor {metric!r} does not tell whether lower or higher is better; pass mode='min' or mode='max'"
        + (f", or did you mean {close[0]!r}?" if close else "")
    )


def _told_by(names: list[list[str]], lower: set[str], higher: set[str]) -> str | None:
    """Gives the direction of the first name that has one of these words, unless its words contradict each other."""
    for words in names:
        # In accuracy_per_class, "per" is no phone error rate.
        telling = [word for word in words if word in lower | higher and (word != "per" or len(words) == 1)]
        if {"neg", "negative"} & set(words) or (telling and telling[-1] in higher and lower & set(telling)):
            break  # error_detection_f1 is a score, and loss_snr is a loss
        if telling:
            return "min" if telling[-1] in lower else "max"
    return None


@dataclass(frozen=True)
class Best:
    """Describes the validation with the best score, as `Result.best` and `Trainer.best` give it.

    Attributes:
        step: The step of its checkpoint.
        epoch: The epochs completed by then.
        score: The monitored value.
    """

    step: int
    epoch: int
    score: float


@dataclass
class _Streak:
    """The validations since `score`, none of which was better than that by more than `margin`."""

    margin: float
    score: float | None
    misses: int


@dataclass
class Ranking:
    """The best `size` validations, best first. Of equal scores the older wins, and NaN is a miss."""

    mode: str
    size: int
    top: list[Best] = field(default_factory=list)
    misses: int = 0
    _streaks: dict[float, _Streak] = field(default_factory=dict)

    @property
    def best(self) -> Best | None:
        return self.top[0] if self.top else None

    def better(self, score: float, than: float) -> bool:
        return score < than if self.mode == "min" else score > than

    def place(self, score: float) -> int | None:
        """Gives where the score would stand, or None if it would not be kept."""
        if not math.isfinite(score):
            return None
        place = sum(not self.better(score, entry.score) for entry in self.top)
        return place if place < self.size else None

    def add(self, entry: Best) -> None:
        place = self.place(entry.score)
        self.misses = 0 if place == 0 else self.misses + 1
        if place is not None:
            self.top.insert(place, entry)
            del self.top[self.size :]
        for streak in self._streaks.values():
            handicapped = entry.score + (streak.margin if self.mode == "min" else -streak.margin)
            if math.isfinite(entry.score) and (streak.score is None or self.better(handicapped, streak.score)):
                streak.score, streak.misses = entry.score, 0
            else:
                streak.misses += 1

    def count_misses_by(self, margin: float) -> None:
        """Begins a second count of misses, in which a gain of `margin` or less is a miss too."""
        if margin:
            self._streaks.setdefault(margin, _Streak(margin, self.best.score if self.best else None, self.misses))

    def misses_by(self, margin: float) -> int:
        return self._streaks[margin].misses if margin else self.misses

    def forgive_misses(self) -> None:
        self.misses = 0
        for streak in self._streaks.values():
            streak.misses = 0

    def forget(self, steps: Collection[int]) -> None:
        self.top = [entry for entry in self.top if entry.step not in steps]

    def clear(self) -> None:
        self.top, self.misses = [], 0
        self._streaks = {margin: _Streak(margin, None, 0) for margin in self._streaks}

    def state_dict(self) -> dict[str, Any]:
        streaks = [asdict(streak) for streak in self._streaks.values()]
        return {"top": [asdict(entry) for entry in self.top], "misses": self.misses, "streaks": streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.top = [Best(**entry) for entry in state["top"]][: self.size]
        self.misses = state["misses"]
        self._streaks = {streak["margin"]: _Streak(**streak) for streak in state.get("streaks", ())}
