"""docs/reference.md is made from the signatures and the docstrings of the public names, whose examples run.

Run this file as a script to write the page again.
"""

import doctest
import inspect
import re
import textwrap
from functools import cached_property
from importlib import import_module
from pathlib import Path

import pytest

import onward

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
RECIPES = ["digits", "text", "audio", "finetune"]

# Each topic's title, the pages that explain it, and its names.
TOPICS = [
    ("Your own loop", "[keeping your own loop](own-loop.md)", "Run"),
    (
        "The trainer",
        "[training](training.md), [resuming](promise.md), [speed](speed.md) and [multi-GPU training](processes.md)",
        "Trainer Result Compute from_lightning from_transformers",
    ),
    (
        "The training step and losses",
        "[training](training.md)",
        "Objective Review Context MultiClass Binary MultiLabel Regression Mixup",
    ),
    (
        "Data",
        "[data loading](data.md)",
        "chunked limited occasional per_process tolerant mixed packed StratifiedBatches",
    ),
    ("Durations", "[training](training.md)", "Duration Steps Epochs Tokens Samples Seconds Percent Clock"),
    (
        "Learning rate schedules",
        "[schedules](schedules.md)",
        "Schedule Warmup Linear Cosine Milestones Piecewise Product Stepped",
    ),
    (
        "Validation, checkpoints and recovery",
        "[validation](validation.md), [the run folder](run-folder.md) and [resuming](promise.md)",
        "Validate Costly Best Keep load_weights load Skip Rollback",
    ),
    (
        "Hooks (callbacks)",
        "[hooks](hooks.md) and [measuring](measuring.md)",
        "Hook EarlyStop BackOff NoImprovement GiveUp Target MinRate TimeLimit EMA SWA Prune Reinitialise Anneal "
        "ModelGraph Energy ReceptiveField Latency",
    ),
    (
        "Logging and experiment trackers",
        "[logging](records.md) and [comparing runs](reports.md)",
        "log Last Histogram Image Audio Table WandB MLflow Writer Record results",
    ),
    (
        "Inference and export",
        "[inference and export](export.md)",
        "Predict Predictions ValueTable ClassTable ProbabilityTable LabelSetTable TensorFile export Export",
    ),
    (
        "Tools for tuning and debugging",
        "[sweeps](sweeps.md), [debugging](debugging.md) and [measuring](measuring.md)",
        "sweep find_rate RateCurve CheckReport Finding replay Replay latency Timing receptive_field",
    ),
    ("Errors", "[training](training.md)", "OnwardError UsageError StoreError NonFiniteError OnwardWarning"),
    (
        "Recipes",
        "[the command line](command-line.md), [the built-in recipes](recipes.md) and [fine-tuning](finetune.md)",
        " ".join(f"recipes.{name}.{name}" for name in RECIPES),
    ),
]
NAMES = [name for _, _, names in TOPICS for name in names.split()]

SETUP = """\
import torch

import onward

model = torch.nn.Linear(4, 3)
batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(5)]
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
objective = onward.Objective(onward.MultiClass(), optimizer)
trainer = onward.Trainer(model, objective, batches, until="2 epochs", validate=onward.Validate(batches))
"""

INTRODUCTION = f"""\
# API reference

This page is generated from the docstrings, which `help(onward.Trainer)` and the like show with the types. Every name
but the recipes is importable from `onward`. These names, with the attributes and methods that the manual gives, are
all that is promised. Commands, flags and config files are under [the command line](command-line.md), and files under
[the run folder](run-folder.md).

Each example starts from these lines:

```python
{SETUP}```"""


def lookup(name):
    module, _, attribute = f"onward.{name}".rpartition(".")
    return getattr(import_module(module), attribute)


def members(value):
    """The public methods and properties that a class defines itself."""
    found = vars(value).items() if inspect.isclass(value) else []
    kinds = property | cached_property
    return {key: each for key, each in found if key[0] != "_" and (inspect.isfunction(each) or isinstance(each, kinds))}


def entries(name):
    """A name and its members, but for those that only override what a base class explains."""
    value = lookup(name)
    new = {key: each for key, each in members(value).items() if not any(hasattr(base, key) for base in value.__bases__)}
    return {name: value} | {f"{name}.{key}": each for key, each in new.items()}


ENTRIES = {key: value for name in NAMES for key, value in entries(name).items()}


def parameters(value):
    found = inspect.signature(value).parameters.values()
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def signature(name, value):
    """The call as a block of code, or nothing for what users do not call."""
    is_base = inspect.isclass(value) and (issubclass(value, Exception) or inspect.isabstract(value))
    if is_base or not callable(value):
        return ""
    call = name + str(inspect.Signature(parameters(value))).replace("'", '"')
    call = re.sub(r"<.*?>", "...", call)  # a default such as a function has no spelling
    call = re.sub(r"(?=.{95})(.{40,90},) ", r"\1\n    ", call)
    return f"```text\n{call}\n```"  # not `py`, which ruff would format


def sections(value):
    """The text of a docstring, and its sections by title."""
    text, *rest = re.split(r"^(Args|Attributes|Example):\n", inspect.getdoc(value), flags=re.MULTILINE)
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return text.strip(), dict(zip(rest[::2], bodies, strict=True))


def items(section):
    """The name and the text of each argument or attribute."""
    return dict(line.split(": ", 1) for line in re.sub(r"\n +", " ", section).splitlines())


def markdown(name, value):
    text, titled = sections(value)
    level = "###" if name in NAMES else "####"
    parts = [f"{level} `{name}`", signature(name, value), text]
    for title, body in titled.items():
        if title == "Example":
            parts.append(f"```{'pycon' if body.startswith('>>>') else 'py'}\n{body}\n```")
        else:
            parts.append("Arguments:" if title == "Args" else "Attributes:")
            parts.append("\n".join(f"- `{key}`: {meaning}" for key, meaning in items(body).items()))
    return "\n\n".join(filter(None, parts))


def page():
    parts = [INTRODUCTION]
    for title, guides, names in TOPICS:
        parts += [f"## {title}", f"The manual covers these under {guides}."]
        parts += [markdown(key, value) for name in names.split() for key, value in entries(name).items()]
    return "\n\n".join(parts) + "\n"


def test_every_public_name_has_one_topic():
    assert sorted(name for name in NAMES if not name.startswith("recipes.")) == onward.__all__, "add it to TOPICS"


def test_the_page_is_up_to_date():
    is_current = PAGE.read_text("utf-8") == page()
    assert is_current, "run `python tests/docs/test_reference.py`"


def test_every_public_name_and_member_has_a_docstring():
    # A class must have its own, and a dataclass without one gets its signature, which ends in no full stop.
    texts = {name: value.__doc__ for name, value in ENTRIES.items()}
    texts |= {f"{name}.{key}": inspect.getdoc(each) for name in NAMES for key, each in members(lookup(name)).items()}
    assert [name for name, text in texts.items() if not (text or "").partition("\n")[0].endswith(".")] == []


def test_a_list_of_arguments_has_all_of_them_and_no_other():
    listed = {name: sections(value)[1].get("Args") for name, value in ENTRIES.items()}
    documented = {name: {key.lstrip("*") for key in items(section)} for name, section in listed.items() if section}
    assert {"Trainer", "Trainer.fit"} <= documented.keys()
    assert documented == {name: {each.name for each in parameters(ENTRIES[name])} for name in documented}


@pytest.mark.parametrize("name", [name for name, value in ENTRIES.items() if ">>>" in (value.__doc__ or "")])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(SETUP, names)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(ENTRIES[name]), names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_links_to_sections_find_their_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.name, page.parent / (target or page.name), anchor)
        for page in PAGE.parent.glob("*.md")
        for target, anchor in re.findall(r"\]\(([\w./-]+\.md|)#([^)]+)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page, target.name, anchor) for page, target, anchor in links if anchor not in anchors(target)] == []


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
