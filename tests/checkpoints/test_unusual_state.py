"""State that is more than plain tensors trains as by hand, comes back exactly, and works with every method."""

import pytest
import torch
import torch.nn.functional as F

import onward
from onward import Review, Validate
from tests.support import assert_same_run, column, processes
from tests.support.unusual_state import (
    CASES,
    TRAIN,
    VALIDATION,
    built,
    by_hand,
    outputs_of,
    train_as_a_rank,
    train_until_killed,
    trainer_for,
)

pytestmark = [
    pytest.mark.parametrize("case", CASES),
    pytest.mark.filterwarnings("ignore:.*(deprecated|beta|prototype)"),
]


@pytest.fixture(autouse=True)
def _eager():
    """torchao compiles its optimizers' steps, which would take a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert processes.run(train_until_killed, CASES, folder, 4) == 0
    return folder


@pytest.fixture(scope="module")
def on_two_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert processes.run_ranks(2, train_as_a_rank, CASES, folder) == [0, 0]
    return folder


def test_it_trains_as_by_hand_and_resumes_after_a_kill(case, killed, run_dir):
    losses, outputs = by_hand(case)
    unbroken = trainer_for(case)
    assert column(unbroken.fit(run_dir, progress=False), "loss") == pytest.approx(losses, rel=1e-5)
    assert torch.equal(outputs_of(unbroken.model), outputs[-1])

    resumed = trainer_for(case, seed=1)  # other first weights, so that all must come from the checkpoint
    resumed.fit(killed / case, progress=False)
    assert "from step 3" in (killed / case / "log.txt").read_text()
    assert torch.equal(outputs_of(resumed.model), outputs[-1])
    assert_same_run(run_dir, killed / case)


def test_its_weights_serve_another_model(case, run_dir, tmp_path):
    _, outputs = by_hand(case)
    best = trainer_for(case).fit(run_dir, progress=False).best.step
    weights = onward.load_weights(run_dir)
    own = built(case, seed=1)[0].state_dict()
    assert {key: type(value) for key, value in weights.items()} == {key: type(value) for key, value in own.items()}

    torch.save(weights, tmp_path / "weights.pt")
    from_file = [] if case.startswith(("own", "torch's")) else [tmp_path / "weights.pt"]  # torch.load refuses those
    for start in (run_dir, weights, *from_file):
        started = trainer_for(case, seed=1, until="0 steps")
        started.fit(start_from=start, progress=False)
        assert torch.equal(outputs_of(started.model), outputs[best])

    other = trainer_for(case, seed=1)
    before = outputs_of(other.model)
    assert torch.equal(other.predict(VALIDATION[:1], run_dir=run_dir).outputs, outputs[best])
    assert torch.equal(outputs_of(other.model), before)


def test_the_check_finds_no_fault_and_leaves_no_trace(case):
    trainer = trainer_for(case)
    report = trainer.check()
    true_leaks = ["leak"] if case == "torch's int8" else []  # it scales by the largest input of the batch
    assert [finding.kind for finding in report.findings if finding.fault] == true_leaks
    trainer.fit(progress=False)
    assert torch.equal(outputs_of(trainer.model), by_hand(case)[1][-1])


def test_averages_are_right_and_leave_training_as_it_is(case):
    heads = []

    class Watch(onward.Hook):
        def after_step(self, trainer):
            heads.append(trainer.model.head.weight.detach().clone())

    trainer = trainer_for(case, hooks=[Watch(), onward.EMA(0.5), onward.SWA(every="1 step")])
    trainer.fit(progress=False)
    assert torch.equal(outputs_of(trainer.model), by_hand(case)[1][-1])
    torch.testing.assert_close(trainer.weights("last", average="swa")["head.weight"], torch.stack(heads).mean(0))
    shares = torch.tensor([1, 1, 2, 4, 8, 16]) / 32
    expected = torch.einsum("s,sij->ij", shares, torch.stack(heads))
    torch.testing.assert_close(trainer.weights("last", average="ema")["head.weight"], expected)


def test_a_replay_finds_where_a_step_went_wrong(case, run_dir, tmp_path):
    def review(model, batch, ctx):
        return Review(loss=F.mse_loss(model(batch[0]), batch[1]) * (torch.nan if ctx.step == 3 else 1))

    with pytest.raises(onward.NonFiniteError):
        trainer_for(case, review=review).fit(run_dir, progress=False)
    replay = onward.replay(run_dir, 4, trainer=trainer_for(case, review=review), debug=True)
    assert "the review function made NaN" in replay.cause
    started = trainer_for(case, seed=1, until="0 steps")
    started.fit(start_from=replay.weights, progress=False)
    assert torch.equal(outputs_of(started.model), by_hand(case)[1][3])


def by_hand_on(case, numbers):
    model, optimizer = built(case)
    for x, y in (TRAIN[number] for number in numbers):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs_of(model)


def test_a_back_off_returns_the_weights_and_the_moments(case):
    def review(model, batch, ctx):
        loss = F.mse_loss(model(batch[0]), batch[1])
        return Review(loss=loss if ctx.training else torch.tensor({2: 1.0, 4: 2.0}.get(ctx.step, 0.0)))

    trainer = trainer_for(case, review=review, hooks=[onward.BackOff(1, 1)])
    trainer.fit(progress=False)
    assert torch.equal(outputs_of(trainer.model), by_hand_on(case, [0, 1, 4, 5]))


@pytest.mark.parametrize(
    ("recover", "learned"), [("skip", [0, 1, 2, 4, 5]), (onward.Rollback("2 steps"), [0, 1, 4, 5])], ids=str
)
def test_a_bad_step_is_undone(case, recover, learned):
    def review(model, batch, ctx):
        factor = torch.nan if ctx.training and ctx.step == 3 else 1
        return Review(loss=F.mse_loss(model(batch[0]), batch[1]) * factor)

    trainer = trainer_for(case, review=review, recover=recover, validate=Validate(VALIDATION, every="6 steps"))
    trainer.fit(progress=False)
    assert torch.equal(outputs_of(trainer.model), by_hand_on(case, learned))


def test_on_two_processes_all_begin_with_the_state_of_the_first_and_end_alike(case, on_two_processes):
    first, second = (torch.load(on_two_processes / f"{case}-{rank}.pt") for rank in range(2))
    assert torch.equal(first["start"], by_hand(case)[1][0])
    assert torch.equal(first["start"], second["start"])
    assert torch.equal(first["end"], second["end"]) == (case != "stream")  # extra state is each process's own
    assert not torch.equal(first["start"], first["end"])
