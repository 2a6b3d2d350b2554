"""The public names that training needs. These and those of `api_tools` and `api_reading` are all that is promised."""

from onward.base.clock import Clock
from onward.base.durations import Duration, Epochs, Percent, Samples, Seconds, Steps, Tokens
from onward.base.errors import NonFiniteError, OnwardError, OnwardWarning, StoreError, UsageError
from onward.base.keep import Keep
from onward.base.media import Audio, Histogram, Image, Last, Table
from onward.base.ranking import Best
from onward.base.reporting import log
from onward.base.review import Context, Review
from onward.base.schedules import Cosine, Linear, Milestones, Piecewise, Product, Schedule, Warmup
from onward.checkpoints.weights import load_weights
from onward.compute.compute import Compute
from onward.data.corpus.mixed import mixed
from onward.data.corpus.packed import packed
from onward.data.feed import chunked, limited, occasional, per_process, tolerant
from onward.data.samplers import StratifiedBatches
from onward.evaluation.predict import Predict, Predictions
from onward.evaluation.validate import Validate
from onward.hooks.anneal import Anneal
from onward.hooks.averages import EMA, SWA
from onward.hooks.backoff import BackOff
from onward.hooks.energy import Energy
from onward.hooks.graph import ModelGraph
from onward.hooks.prune import Prune
from onward.hooks.reinitialise import Reinitialise
from onward.hooks.stopping import EarlyStop, GiveUp, MinRate, NoImprovement, Target, TimeLimit
from onward.loop.ending import Result
from onward.loop.hook import Hook
from onward.loop.trainer import Trainer
from onward.metrics.scorer import Costly
from onward.own_loop.run import Run
from onward.runs.records import Record
from onward.step.objective import Objective, Stepped
from onward.step.recovery import Rollback, Skip
from onward.tasks.mixup import Mixup
from onward.tasks.standard import Binary, MultiClass, MultiLabel, Regression
from onward.writers.predictions import ClassTable, LabelSetTable, ProbabilityTable, ValueTable
from onward.writers.tensors import TensorFile
from onward.writers.writer import Writer

__all__ = [
    "EMA",
    "SWA",
    "Anneal",
    "Audio",
    "BackOff",
    "Best",
    "Binary",
    "ClassTable",
    "Clock",
    "Compute",
    "Context",
    "Cosine",
    "Costly",
    "Duration",
    "EarlyStop",
    "Energy",
    "Epochs",
    "GiveUp",
    "Histogram",
    "Hook",
    "Image",
    "Keep",
    "LabelSetTable",
    "Last",
    "Linear",
    "Milestones",
    "MinRate",
    "Mixup",
    "ModelGraph",
    "MultiClass",
    "MultiLabel",
    "NoImprovement",
    "NonFiniteError",
    "Objective",
    "OnwardError",
    "OnwardWarning",
    "Percent",
    "Piecewise",
    "Predict",
    "Predictions",
    "ProbabilityTable",
    "Product",
    "Prune",
    "Record",
    "Regression",
    "Reinitialise",
    "Result",
    "Review",
    "Rollback",
    "Run",
    "Samples",
    "Schedule",
    "Seconds",
    "Skip",
    "Stepped",
    "Steps",
    "StoreError",
    "StratifiedBatches",
    "Table",
    "Target",
    "TensorFile",
    "TimeLimit",
    "Tokens",
    "Trainer",
    "UsageError",
    "Validate",
    "ValueTable",
    "Warmup",
    "Writer",
    "chunked",
    "limited",
    "load_weights",
    "log",
    "mixed",
    "occasional",
    "packed",
    "per_process",
    "tolerant",
]
