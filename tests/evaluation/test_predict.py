import csv
import io
import os
import signal
import weakref
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data as stock
from torch.utils.data import DataLoader, TensorDataset

import onward
from onward import (
    ClassTable,
    LabelSetTable,
    MultiClass,
    Objective,
    Predict,
    ProbabilityTable,
    Review,
    StoreError,
    Trainer,
    UsageError,
    Validate,
    ValueTable,
)
from tests.support import (
    CPU,
    Noisy,
    assert_same_run,
    assert_same_weights,
    classifier,
    folder_content,
    network,
    processes,
    slope,
)
from tests.support.cli import cli, named, small  # noqa: F401

ROWS = TensorDataset(torch.arange(25.0))


def predictor(model=None, predict=None, review=slope, **options):
    """Its training data cannot be built, and by default it gives its inputs back."""
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1)
    options = {"until": "1 step", "predict": predict, "compute": CPU} | options
    return Trainer(nn.Identity() if model is None else model, Objective(review, optimizer), pytest.fail, **options)


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if Path(path).suffix == ".tsv" else ","))


class Counting(stock.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(25.0))


class Evens(stock.Sampler):
    def __iter__(self):
        return iter([*range(0, 25, 2), *range(1, 25, 2)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(ROWS, 10),
        lambda: DataLoader(ROWS, 10, shuffle=True, drop_last=True),
        lambda: DataLoader(ROWS, 4, shuffle=True, num_workers=2, in_order=False),
        lambda: DataLoader(ROWS, 10, sampler=stock.WeightedRandomSampler(torch.ones(25), 40)),
        lambda: DataLoader(ROWS, 10, sampler=stock.DistributedSampler(ROWS, 2, 1)),
        lambda: DataLoader(ROWS, batch_sampler=stock.BatchSampler(stock.RandomSampler(ROWS), 10, True)),
        lambda: DataLoader(ROWS, batch_sampler=onward.StratifiedBatches([0, 1, 2, 3, 4] * 5, 10)),
        lambda: DataLoader(ROWS, batch_sampler=[list(range(20)), list(range(20, 25))]),
        lambda: DataLoader(ROWS, None, sampler=stock.BatchSampler(stock.RandomSampler(ROWS), 10, True)),
        lambda: DataLoader(Counting(), 10, drop_last=True, num_workers=2),
        lambda: (batch for batch in torch.arange(25.0).split(10)),
        lambda: lambda: [np.arange(20.0), np.arange(0.0), np.arange(20.0, 25)],
    ],
)
def test_every_sample_comes_once_and_in_order(make):
    ids, outputs = predictor().predict(make())
    assert ids == outputs.tolist() == list(range(25))


@pytest.mark.parametrize(("sampler", "order"), [(stock.SubsetRandomSampler([9, 3, 20]), [3, 9, 20]), ([7, 2], [7, 2])])
def test_a_chosen_part_keeps_its_indices(sampler, order):
    ids, outputs = predictor().predict(DataLoader(ROWS, 2, sampler=sampler, drop_last=True))
    assert ids == outputs.tolist() == order


def test_a_loader_that_cannot_be_put_in_order_is_refused(tmp_path):
    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    for loader, words in [
        (DataLoader(ROWS, 5, sampler=Evens()), "Evens gave sample 2 in place of 1"),
        (DataLoader(ROWS, batch_sampler=[[0, 1], [2, 3]]), "4 of the 25 samples"),
        (Own(ROWS, 10, shuffle=True), "Own may reorder"),
        (Own(ROWS, 10, drop_last=True), "Own may reorder or drop"),
        ([], "empty"),
        ([torch.zeros(0)], "empty"),
    ]:
        with pytest.raises(UsageError, match=words):
            predictor().predict(loader, tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == []
    assert predictor().predict(Own(ROWS, 10)).ids == list(range(25))


def test_ids_and_nested_outputs():
    batches = [{"input": torch.ones(2, 3), "id": ["a", "b"]}, {"input": torch.ones(1, 3), "id": ["c"]}]
    assert predictor().predict(batches).ids == ["a", "b", "c"]

    def function(model, batch, ctx):
        assert not ctx.training
        return {"sum": batch[0].sum(1), "more": (batch[0], ["text"] * len(batch[0]))}

    batches = [(torch.ones(2, 3), torch.tensor([70, 50])), (torch.ones(1, 2), torch.tensor([60]))]
    ids, outputs = predictor(predict=Predict(function, ids=-1)).predict(batches)
    assert (ids, outputs["sum"].tolist(), outputs["more"][1]) == ([70, 50, 60], [3, 3, 2], ["text"] * 3)
    assert [len(each) for each in outputs["more"][0]] == [3, 3, 2]


def overfitting(**options):
    """Its validation labels are the opposite, so that the best checkpoint is not the last."""
    opposite = Validate([(Noisy().x, 1 - Noisy().y)])
    return classifier(validate=opposite, hooks=[onward.EMA(0.5)], lr=0.05, **options)


@pytest.mark.parametrize("where", ["memory", "own folder", "another's folder"])
def test_best_last_and_averaged_weights(where, run_dir):
    trainer, inputs = overfitting(), torch.randn(6, 4)
    assert trainer.fit(run_dir, progress=False).best.step == 5
    if where != "own folder":
        trainer = overfitting()
    if where == "memory":
        trainer.fit(progress=False)
    source = {"run_dir": run_dir} if where == "another's folder" else {}
    before, seen = {key: value.clone() for key, value in trainer.model.state_dict().items()}, set()
    for checkpoint, average in [("best", None), ("last", None), (None, True), ("last", "ema"), (5, None)]:
        model = network().eval()
        model.load_state_dict(onward.load_weights(run_dir, checkpoint or "best", average=average))
        found = trainer.predict([inputs], checkpoint=checkpoint, average=average, **source).outputs
        assert torch.equal(found, model(inputs))
        seen.add(found.sum().item())
    assert len(seen) == 4
    assert_same_weights(before, trainer.model.state_dict())
    assert trainer.model.training
    assert torch.equal(trainer.predict([inputs]).outputs, trainer.model.eval()(inputs))


def test_an_annealed_attribute_and_the_clock_are_the_checkpoints(run_dir):
    def make():
        def function(model, batch, ctx):
            return torch.tensor([[model.temperature, ctx.step]])

        trainer = overfitting(predict=function)
        trainer.model.temperature = 1.0
        trainer.hooks.append(onward.Anneal("model.temperature", lambda clock: 2 + clock.step))
        return trainer

    (fitted := make()).fit(run_dir, progress=False)
    for trainer, own in [(fitted, 17), (make(), 1)]:
        assert trainer.predict([torch.ones(1)], run_dir=run_dir).outputs.tolist() == [[7, 5]]
        assert trainer.model.temperature == own


def test_a_lazy_model_and_the_folder_of_one_checkpoint(run_dir):
    def make():
        return classifier("1 epoch", model=nn.LazyLinear(2))

    (fitted := make()).fit(run_dir, progress=False)
    inputs = torch.randn(3, 4)
    found = make().predict([inputs], run_dir=run_dir / "checkpoints" / "step-00000005")
    assert torch.equal(found.outputs, fitted.model(inputs))


def test_predicting_in_the_middle_of_a_run_leaves_no_trace(tmp_path):
    class Peek(onward.Hook):
        def after_step(self, trainer):
            before = torch.get_rng_state()
            assert len(trainer.predict(trainer.data).ids) == 40
            if trainer.step > 5:
                trainer.predict(trainer.data, checkpoint="best")
            assert torch.equal(before, torch.get_rng_state())

    classifier().fit(tmp_path / "plain", progress=False)
    classifier(hooks=[Peek()]).fit(tmp_path / "peeked", progress=False)
    assert_same_run(tmp_path / "plain", tmp_path / "peeked")


def test_random_inputs_are_predicted_alike_each_time():
    trainer = classifier()
    first = trainer.predict(trainer.data).outputs
    torch.manual_seed(5)
    assert torch.equal(first, trainer.predict(trainer.data).outputs)


def test_mixed_precision_applies():
    model, inputs = nn.Linear(4, 3), torch.randn(5, 4)
    found = predictor(model, compute=onward.Compute("cpu", "bf16")).predict([inputs]).outputs
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(found, model(inputs).float(), rtol=0, atol=0)
    assert not torch.equal(found, model(inputs))


def recurrent(model, batch, ctx):
    outputs, state = model(batch, ctx.carry)
    return Review(output=outputs, carry=state)


@pytest.mark.parametrize("dim", [0, 1])
def test_chunks_carry_their_state_and_are_joined_again(dim):
    model, sequences = nn.LSTM(2, 3, batch_first=bool(dim)), torch.randn(5, 10, 2)
    batches = [each.transpose(1, dim) for each in sequences.split(3)]
    expected = model(sequences.transpose(1, dim))[0].transpose(1, dim)
    for trainer in (predictor(model, recurrent), predictor(model, review=onward.Regression(carry=True))):
        ids, outputs = trainer.predict(onward.chunked(batches, 4, dim))
        assert ids == [0, 1, 2, 3, 4]
        torch.testing.assert_close(outputs, expected)


def test_a_contiguous_stream_carries_its_state_across_batches():
    model, stream = nn.GRU(2, 3, batch_first=True), torch.randn(1, 12, 2)
    outputs = predictor(model, recurrent).predict(onward.chunked(list(stream.split(6, 1)), 4, contiguous=True)).outputs
    torch.testing.assert_close(outputs.flatten(0, 1), model(stream)[0][0])


def test_outputs_that_do_not_follow_the_chunked_axis():
    def total(model, batch, ctx):
        so_far = batch.sum(1) + (0 if ctx.carry is None else ctx.carry)
        return Review(output=so_far, carry=so_far)

    sequences = torch.randn(2, 10, 4)
    data = onward.chunked([sequences], 4)
    with pytest.raises(UsageError, match="join="):
        predictor(predict=total).predict(data)
    torch.testing.assert_close(predictor(predict=Predict(total, join="last")).predict(data).outputs, sequences.sum(1))
    strided = Predict(lambda model, batch, ctx: batch[:, ::2].mT, join=-1)
    assert torch.equal(predictor(predict=strided).predict(data).outputs, sequences[:, ::2].mT)


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
def test_no_batch_outlives_the_next(name, tmp_path, monkeypatch):
    from onward.evaluation import predict as prediction

    alive, most, on_host = [], [], prediction.as_host_tensors

    def noted(outputs):
        copied = on_host(outputs)
        alive.extend([weakref.ref(outputs), weakref.ref(copied)])
        most.append(sum(each() is not None for each in alive))
        return copied

    monkeypatch.setattr(prediction, "as_host_tensors", noted)
    predictor().predict((torch.ones(2, 3) for _ in range(50)), tmp_path / name)
    assert len(most) == 50
    assert max(most) <= 4


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@pytest.mark.parametrize(
    ("writer", "expected"),
    [
        (ClassTable(["007", "NA", 'é,"\t']), [["id", "label"], ["0", 'é,"\t'], ["1", "007"]]),
        (ClassTable(id_column="path"), [["path", "label"], ["0", "2"], ["1", "0"]]),
        (
            ProbabilityTable(list("abc")),
            [["id", "a", "b", "c"], ["0", "0.1", "0.5", "0.7"], ["1", "0.3", "0.0", "1e-09"]],
        ),
        (LabelSetTable(list("abc")), [["id", "labels"], ["0", "b;c"], ["1", ""]]),
        (LabelSetTable(list("abc"), threshold=0.2, separator=" "), [["id", "labels"], ["0", "b c"], ["1", "a"]]),
    ],
)
def test_tables(writer, expected, name, tmp_path):
    batches = [torch.tensor([[0.1, 0.5, 0.7]]), torch.tensor([[0.3, 0, 1e-9]])]
    assert predictor().predict(batches, tmp_path / "new" / name, writer=writer) is None
    assert table(tmp_path / "new" / name) == expected


@pytest.mark.parametrize(
    ("task", "outputs", "expected"),
    [
        (MultiClass(), [[-3.0, -1]], ["label", "1"]),
        (onward.MultiLabel(threshold=0.3), [[-0.5, -1, 2]], ["labels", "0;2"]),
        (onward.Binary(threshold=0.3), [-0.5], ["label", "1"]),
        (onward.Binary(), [[-0.5]], ["label", "0"]),
        (onward.Regression(), [[-0.5]], ["value", "-0.5"]),
    ],
)
def test_a_ready_review_knows_its_table(task, outputs, expected, tmp_path):
    predictor(review=task).predict([(torch.tensor(outputs),)], tmp_path / "out.csv")
    assert [row[1] for row in table(tmp_path / "out.csv")] == expected


def test_one_probability_serves_two_named_classes(tmp_path):
    predictor().predict([torch.tensor([0.25])], tmp_path / "out.csv", writer=ProbabilityTable(["no", "yes"]))
    assert table(tmp_path / "out.csv") == [["id", "no", "yes"], ["0", "0.75", "0.25"]]


def test_formulas_stay_text(tmp_path):
    risky, plain = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1", "\r=1"], ["-1", "a=b", "a\n=b", "007"]
    batches = [{"input": torch.tensor([[0.9, 0.6]] * 11), "id": risky + plain}]
    for writer, heading, cells in [
        (ClassTable, ["label"], ["'=a"]),
        (LabelSetTable, ["labels"], ["'=a;'@b"]),
        (ProbabilityTable, ["'=a", "'@b"], ["0.9", "0.6"]),
    ]:
        predictor().predict(batches, tmp_path / "out.csv", writer=writer(["=a", "@b"]))
        ids = ["'" + each for each in risky] + plain
        assert table(tmp_path / "out.csv") == [["id", *heading], *([each, *cells] for each in ids)]


def test_raw_tensors_are_read_by_numpy(tmp_path):
    def function(model, batch, ctx):
        return {"frames": batch["x"], "best": (batch["x"].amax(1).bfloat16(), batch["x"][:, 0] > 0)}

    first, second = torch.randn(2, 3, 2), torch.randn(1, 5, 2)
    batches = [{"x": first, "ids": ["=a", "007"]}, {"x": second, "ids": ["längerer Name"]}]
    predictor(predict=function).predict(batches, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as found:
        assert found["ids"].tolist() == ["=a", "007", "längerer Name"]
        assert found["outputs.frames.shapes"].tolist() == [[3, 2], [3, 2], [5, 2]]
        assert found["outputs.frames"].tolist() == first.flatten().tolist() + second.flatten().tolist()
        assert found["outputs.best.0"].tolist() == torch.cat([first.amax(1), second.amax(1)]).bfloat16().tolist()
        assert found["outputs.best.1"].dtype == bool
    predictor().predict(DataLoader(ROWS, 10), tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as found:
        assert found["ids"].tolist() == found["outputs"].tolist() == list(range(25))
    assert sorted(os.listdir(tmp_path)) == [".onward-outputs", "out.npz"]


def test_a_writer_of_ones_own(tmp_path):
    def lines(path, batches):
        with path.open("w") as file:
            for ids, outputs in batches:
                file.write(f"{ids[0]} {outputs.sum():g}\n")

    predictor(predict=Predict(writer=lines)).predict(DataLoader(ROWS, 20), tmp_path / "sums.txt")
    assert (tmp_path / "sums.txt").read_text() == "0 190\n20 110\n"


def killed_while_writing(path):
    def function(model, batch, ctx):
        if batch[0, 0] == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    predictor(predict=function).predict(
        [torch.full((5000, 2), float(number)) for number in range(5)], path, overwrite=True
    )


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
def test_a_kill_leaves_the_old_file_and_the_next_call_tidies_up(name, tmp_path):
    (path := tmp_path / name).write_text("old")
    assert processes.run(killed_while_writing, path) == -signal.SIGKILL
    assert path.read_text() == "old"
    if name == "out.csv":
        assert (tmp_path / ".partial-out.csv").stat().st_size > 100_000
    predictor().predict([torch.ones(1)], path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == [".onward-outputs", name]


def test_two_predictions_cannot_write_one_file_at_once(tmp_path):
    def batches():
        yield torch.ones(1)
        with pytest.raises(StoreError, match="another prediction"):
            predictor().predict([torch.zeros(9)], tmp_path / "out.csv")
        yield torch.ones(1)

    predictor().predict(batches(), tmp_path / "out.csv")
    assert folder_content(tmp_path) == {"out.csv": b"id,value\r\n0,1.0\r\n1,1.0\r\n", ".onward-outputs": ANY}


def test_a_failure_is_reported_as_what_it_is_and_leaves_the_old_file(tmp_path):
    def unreadable():
        yield torch.ones(1)
        raise FileNotFoundError("clip.wav")

    def swallowing(path, batches):
        try:
            ValueTable()(path, batches)
        except OSError:
            path.write_text("half")

    def full(path, batches):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "out.csv").write_text("old")
    for writer, error, words in [
        (ValueTable(), FileNotFoundError, "clip.wav"),
        (swallowing, FileNotFoundError, "clip.wav"),
        (full, StoreError, "out.csv: No space left"),
    ]:
        with pytest.raises(error, match=words):
            predictor().predict(unreadable(), path, writer=writer, overwrite=True)
        assert folder_content(tmp_path) == {"out.csv": b"old"}
    with pytest.raises(UsageError, match="must read all batches"):
        predictor().predict(ONE, path, writer=lambda path, batches: path.write_text("none"), overwrite=True)
    assert path.read_text() == "old"


ONE = [torch.tensor([[2.0, -1]])]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: predictor().predict(ONE, "out.csv", writer=ProbabilityTable()), "sample 0 has the output 2.*softmax"),
        (lambda: predictor().predict([ONE[0] * torch.nan], "out.csv", writer=ClassTable()), "nan"),
        (lambda: predictor().predict(ONE, "out.csv", writer=ClassTable(list("abc"))), "expects 3 outputs"),
        (lambda: predictor().predict([torch.ones(1, 2, 2)], "out.csv"), r"\.npz"),
        (lambda: predictor().predict(ONE, "out.xlsx"), "no writer for out.xlsx"),
        (lambda: predictor().predict(ONE, "out.csv", writer=ClassTable), "an instance"),
        (lambda: predictor().predict(ONE, writer=ClassTable()), "`out`"),
        (lambda: predictor().predict(ONE, "."), "not a plain file"),
        (lambda: predictor().predict("new.csv"), r"Predict\(data="),
        (lambda: predictor().predict("new.csv", "./new.csv"), "its own input"),
        (lambda: predictor().predict(ONE, checkpoint="best"), "not been fitted"),
        (lambda: predictor(predict=lambda model, batch, ctx: batch[0]).predict(ONE), "one row for each sample"),
        (lambda: predictor(predict=lambda model, batch, ctx: None).predict(ONE), "no output"),
        (lambda: predictor(predict=Predict(ids=0)).predict([ONE]), "one name or number"),
        (lambda: Predict(lambda model, batch: None), r"\(model, batch, ctx\)"),
        (lambda: LabelSetTable(["a;b"]), "holds the separator"),
        (lambda: ClassTable(["a", "a"]), "twice"),
    ],
)
def test_mistakes(mistake, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=words):
        mistake()
    assert os.listdir() == []


def numbered_rows(path, size):
    rows = torch.tensor(np.loadtxt(path, ndmin=2), dtype=torch.float32)
    return DataLoader([(row, f"row {number}") for number, row in enumerate(rows, 1)], size, shuffle=True)


def signs(data: Path, batch_size: int = 4) -> Trainer:
    def labelled():
        return [(x, (x[:, 0] > 0).long()) for x, _ in numbered_rows(data, 40)]

    if batch_size == 2:
        print("this is no prediction")
    model = nn.Linear(4, 2)
    return Trainer(
        model,
        Objective(MultiClass(), torch.optim.SGD(model.parameters(), 1)),
        labelled,
        until="30 steps",
        validate=Validate(labelled, every="10 steps"),
        predict=Predict(ids=1, data=lambda path: numbered_rows(path, batch_size), writer=ClassTable(["minus", "plus"])),
        hooks=[onward.EMA(0.9)],
        compute=CPU,
    )


def test_the_command_needs_no_training_data(cli):  # noqa: F811
    np.savetxt("train.txt", Noisy().x)
    assert cli("train", f"{__name__}:signs", "--data", "train.txt", "--run-dir", "run", "--quiet").status == 0
    os.remove("train.txt")
    np.savetxt("new.txt", new := torch.tensor([[3.0, 0, 0, 0], [-3, 0, 0, 0], [2, 0, 0, 0]]))
    before = folder_content("run")

    printed = cli("predict", "run", "--data", "new.txt", "--batch-size", 2).out
    assert list(csv.reader(io.StringIO(printed))) == [
        ["id", "label"],
        ["row 1", "plus"],
        ["row 2", "minus"],
        ["row 3", "plus"],
    ]

    chosen = ["--checkpoint", "last", "--average"]
    assert cli("predict", "run", "--data", "new.txt", "--out", "p.tsv", "--probabilities", *chosen).status == 0
    weights = onward.load_weights("run", "last", average=True)
    expected = (new @ weights["weight"].T + weights["bias"]).softmax(1)
    heading, *rows = table("p.tsv")
    assert heading == ["id", "minus", "plus"]
    torch.testing.assert_close(torch.tensor([[float(cell) for cell in row[1:]] for row in rows]), expected)

    cli("predict", "run", "--data", "gone.txt").refused("gone.txt", "no such file")
    cli("predict", "run", "--data", "new.txt", "--out", "run/metrics.jsonl").refused("inside the run folder")
    cli("predict", "run", "--data", "new.txt", "--out", "new.txt").refused("its own input")
    cli("predict", "run", "--data", "new.txt", "--out", "p.npz", "--probabilities").refused(".csv")
    cli("predict", "run").refused("no test data", "--data")
    cli("predict", "nowhere").refused("no run in nowhere")
    assert "--batch-size" in cli("predict", "run", "--help").out
    assert folder_content("run") == before


def test_without_new_data_the_command_predicts_the_test_set(cli):  # noqa: F811
    assert cli("train", named(small), "--run-dir", "run", "--quiet").status == 0
    assert cli("predict", "run", "--out", "p.npz").status == 0
    with np.load("p.npz") as found:
        assert (found["ids"].tolist(), found["outputs"].shape) == (list(range(12)), (12, 2))
    cli("predict", "run", "--data", "p.npz").refused("Predict(data=")
