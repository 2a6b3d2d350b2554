"""Batches whose samples differ in length: how they are counted, and what the check makes of them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence, unpack_sequence
from torch.utils.data import DataLoader, default_collate

import onward
from onward import Objective, Review, Trainer, UsageError, Validate
from onward.base.batch_size import SizeWatch
from onward.base.errors import Cause, cause_of
from onward.base.nested import leaves
from tests.support import CPU, assert_resumes_exactly, walker

pytestmark = pytest.mark.filterwarnings("ignore:.*prototype")


def clips(*lengths, shape=()):
    return [torch.ones(length, *shape) for length in lengths]


def packed(sequences):
    return pack_sequence(sequences, enforce_sorted=False)


def jagged(sequences):
    return torch.nested.nested_tensor(sequences, layout=torch.jagged)


def weight_of(batch, review=lambda model, loss: Review(model.w * 0 + loss)):
    """What the batch weighs in a mean, beside a batch of one sample."""
    single = torch.ones(1)
    trainer = walker("1 step", review=lambda model, given, ctx: review(model, float(given is single)))
    return round(1 / trainer.evaluate([batch, single])["loss"] - 1)


LABELS = torch.arange(4)
CLEAR = {
    "clips and labels": ((clips(9, 5, 7, 6), LABELS), 4),
    "clips of one length": ((clips(9, 9, 9, 9), LABELS), 4),
    "clips and their targets": ((clips(9, 5, shape=(3,)), clips(9, 5)), 2),
    "clips alone": (clips(9, 5, 7), 3),
    "one clip": ((clips(9), clips(9)), 1),
    "NumPy clips and lengths": ({"audio": [np.ones((9, 2)), np.ones((9, 2))], "frames": [9, 9]}, 2),
    "pairs": (list(zip(clips(9, 9, 9, 9), LABELS, strict=True)), 4),
    "pictures and boxes": ((clips(3, 3, shape=(8, 8)), [{"boxes": each} for each in clips(1, 5, shape=(4,))]), 2),
    "jagged": ((jagged(clips(9, 5, 7, 6)), LABELS), 4),
    "nested": (torch.nested.nested_tensor(clips(9, 5, 7)), 3),
    "packed, a label for each sequence": ((packed(clips(9, 5, 7, 6)), LABELS), 4),
    "packed, a label for each token": ((packed(clips(9, 5)), packed(clips(9, 5))), 14),
    "inputs and targets": (clips(9, 9), 9),
    "two views and labels": ((clips(4, 4, shape=(3,)), LABELS), 4),
    "two views": ({"views": clips(6, 6, shape=(3,))}, 6),
    "columns": (default_collate([{"features": [0.1, 0.2]}] * 5), 5),
    "ids first": ({"id": ["a", "b", "c", "d"], "audio": clips(9, 5, 7, 6)}, 4),
    "a dict of inputs and labels": ([{"x": torch.ones(4, 3)}, LABELS], 4),
    "a dict of clips and labels": ([{"x": clips(9, 5, 7, 6)}, LABELS], 4),
    "a table beside the labels": ((torch.ones(4, 3), torch.ones(7), LABELS), 4),
}
UNCLEAR = {
    "time first": (torch.ones(9, 4, 3), LABELS),
    "fields or clips": clips(9, 5, shape=(3,)),
    "one field or one clip": (clips(9, shape=(3,)), clips(9, shape=(3,))),
    "many crops or clips": {"x": clips(9, 9, 9, 9, shape=(3,))},
    "too many labels": (clips(9, 5), LABELS),
}


@pytest.mark.parametrize("name", CLEAR)
def test_a_batch_weighs_as_many_as_its_samples(name):
    batch, count = CLEAR[name]
    assert weight_of(batch) == count


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_size_is_refused_unless_the_review_gives_it(name):
    with pytest.raises(UsageError, match=r"size of a batch is unclear.*count="):
        weight_of(UNCLEAR[name])
    assert weight_of(UNCLEAR[name], lambda model, loss: Review(model.w * 0 + loss, count=1 if loss else 3)) == 3


def uncounted(until, data, **options):
    return walker(until, data, review=lambda model, batch, ctx: Review(model.w + 0), **options)


def time_first(*sizes):
    return [(torch.ones(9, size, 3), torch.ones(size)) for size in sizes]


@pytest.mark.parametrize("data", [time_first(4, 4, 2), lambda: iter(time_first(4, 4))], ids=["unequal", "unknown"])
def test_a_guess_that_may_do_harm_is_refused_by_the_first_step(data, run_dir):
    for trainer in (uncounted("1 epoch", data), uncounted("1 epoch", None, validate=Validate(data))):
        with pytest.raises(UsageError, match="first array has 9 rows and the next has 4") as caught:
            trainer.fit(progress=False)
        assert trainer.step <= 1 and cause_of(caught.value) is Cause.REFUSAL


def test_a_guess_that_weighs_all_batches_rightly_is_not_refused():
    flat_targets = [(torch.ones(length, 4), torch.ones(4 * length)) for length in (9, 9, 5)]
    for data in (time_first(4, 4, 4), flat_targets):
        assert uncounted("1 epoch", data, validate=Validate(data)).fit(progress=False).step == 3


def collated(collate):
    return DataLoader(range(10), 4, collate_fn=lambda rows: collate(torch.tensor(rows, dtype=torch.float)))


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: (rows, torch.ones(5 + int(rows[0]), 6)),
        lambda rows: (rows, torch.eye(7)),
        lambda rows: ([rows[:, None]] * 8,),
    ],
    ids=["boxes", "one graph for all", "crops"],
)
def test_a_loaders_batch_size_settles_which_field_has_the_samples(collate):
    def review(model, batch, ctx):
        return Review(model.w * 0 + next(iter(leaves(batch))).mean())

    data = collated(collate)
    result = walker("1 step", data, review=review, accumulate=3, validate=Validate(data)).fit(progress=False)
    assert [line["loss"] for line in result.history] == pytest.approx([4.5, 4.5])


@pytest.mark.parametrize("length", [2, 4, 9])
def test_time_first_batches_from_a_loader_are_refused_whatever_their_length(length):
    with pytest.raises(UsageError, match="size of a batch is unclear"):
        uncounted("1 epoch", None).evaluate(collated(lambda rows: (rows.expand(length, -1), rows)))


def test_a_run_that_began_with_a_guess_goes_on_until_that_does_harm(run_dir, monkeypatch):
    def trainer(until):
        return uncounted(until, lambda: iter(time_first(4, 4, 4, 2)))

    with monkeypatch.context() as patch:  # as onward 0.2 began it
        patch.setattr(SizeWatch, "refuse_guess", lambda *_: None)
        trainer("1 step").fit(run_dir, progress=False)
    assert trainer("2 steps").fit(run_dir, progress=False).step == 2
    with pytest.raises(UsageError, match="size of a batch is unclear"):
        trainer("4 steps").fit(run_dir, progress=False)


@pytest.mark.parametrize("data", [[clips(9, 9, 9), clips(9, 9)], time_first(9, 2)])
def test_a_batch_that_seemed_clear_is_refused_once_another_shows_that_it_was_not(data):
    with pytest.raises(UsageError, match="size of a batch is unclear"):
        uncounted("1 step", None).evaluate(data)


def test_accumulated_clips_give_the_update_and_the_mean_of_the_joined_batch():
    def review(model, batch, ctx):
        mean = torch.stack([clip.mean() for clip in batch[0]]).mean()
        return Review(model.w * mean, scalars={"level": mean})

    samples = [(torch.full((length,), level), 0) for length, level in [(50, 1.0), (3, 2.0), (4, 6.0), (2, 11.0)]]
    data = DataLoader(samples, 3, collate_fn=lambda pairs: ([x for x, _ in pairs], torch.tensor([y for _, y in pairs])))
    trainer = walker("1 step", data, review=review, accumulate=2)
    assert trainer.fit(progress=False).history[0]["level"] == pytest.approx(5)
    assert trainer.model.w.item() == pytest.approx(-5)


class Encoder(nn.Module):
    """Gives a row for each sequence, which is as wide as the batch is large. With `leaky`, they are centred."""

    def __init__(self, leaky=False):
        super().__init__()
        self.gru, self.leaky = nn.GRU(3, 3), leaky

    def forward(self, given):
        if isinstance(given, torch.Tensor) and not given.is_nested:
            return self.gru(given)[0]  # one clip
        if not isinstance(given, nn.utils.rnn.PackedSequence):
            given = packed(list(given.unbind() if isinstance(given, torch.Tensor) else given))
        rows = self.gru(given)[1][0]
        return rows - rows.mean(0) if self.leaky else rows


def last_frames(outputs):
    return torch.stack([each[-1] for each in outputs])


def packs(model, batch):
    return model(pack_padded_sequence(batch[0].transpose(0, 1), batch[1], enforce_sorted=False))


# How the sequences are collated, and how the review gets a row for each from the model.
JOBS = {
    "list": (list, lambda model, x: model(x)),
    "packed": (packed, lambda model, x: model(x)),
    "packed by the review": (lambda x: (pad_sequence(x, batch_first=True), torch.tensor(list(map(len, x)))), packs),
    "jagged": (jagged, lambda model, x: model(x)),
    "nested": (torch.nested.nested_tensor, lambda model, x: model(x)),
    "one by one": (list, lambda model, x: last_frames(map(model, x))),
    "stock GRU": (packed, lambda model, x: last_frames(unpack_sequence(model.gru(x)[0]))),
}


def trainer_for(name, *, leaky=False, **options):
    collate, rows_of = JOBS[name]

    def review(model, batch, ctx):
        rows = rows_of(model, batch[0])
        return Review(F.cross_entropy(rows, batch[1]))

    torch.manual_seed(0)
    model = Encoder(leaky)
    data = [(collate([torch.randn(n, 3) for n in lengths]), torch.arange(3)) for lengths in [(3, 7, 5), (6, 2, 4)]]
    objective = Objective(review, torch.optim.Adam(model.parameters(), 0.01))
    return Trainer(model, objective, data, until="3 epochs", validate=Validate(data), seed=0, compute=CPU, **options)


@pytest.mark.parametrize("name", JOBS)
def test_the_check_finds_nothing_in_a_sound_model(name):
    assert trainer_for(name).check().findings == ()


@pytest.mark.parametrize("name", ["list", "packed", "packed by the review", "jagged", "nested"])
def test_the_check_still_finds_a_true_leak(name):
    (finding,) = trainer_for(name, leaky=True).check().findings
    assert finding.kind == "leak" and "in model (Encoder)" in finding.problem and "batch of 3" in finding.problem


@pytest.mark.parametrize("name", ["jagged", "nested"])
def test_nested_tensors_train_as_their_list_does_and_resume(name, tmp_path):
    assert trainer_for(name).fit(progress=False).history == trainer_for("list").fit(progress=False).history
    assert_resumes_exactly(lambda: trainer_for(name), tmp_path, [3])


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_nested_output_becomes_a_list_of_samples(layout):
    def review(model, batch, ctx):
        return Review(model.w, output=batch)

    data = [torch.nested.nested_tensor(clips(*lengths), layout=layout) for lengths in [(3, 1), (2,)]]
    validate = Validate(data, metrics={"frames": lambda samples: sum(map(len, samples))})
    trainer = walker("1 step", review=review, validate=validate, predict=onward.Predict(lambda model, x, ctx: x * 2))
    assert trainer.evaluate()["frames"] == 6
    assert [each.tolist() for each in trainer.predict(data).outputs] == [[2, 2, 2], [2], [2, 2]]
