"""`Run`: all that onward does for a run, around a training loop of the user's own."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, overload

from onward.base.durations import Duration, Epochs, Samples, Steps, Tokens, duration, save_interval, steps_or_interval
from onward.base.errors import UsageError, whole_number
from onward.base.heartbeat import beat
from onward.base.keep import Keep, as_keep
from onward.compute.compute import Compute, timeout_seconds
from onward.core import ending
from onward.core.opening import Opened, Options, opened
from onward.own_loop import rehearsal
from onward.own_loop.entries import Entries
from onward.own_loop.logbook import Line, Monitor, check_line, line_of
from onward.own_loop.loops import Loops, outside_the_block
from onward.own_loop.passes import Accumulated
from onward.own_loop.session import Paused, Plan, Session
from onward.runs.locate import folder_to_train_in
from onward.runs.records import State
from onward.writers.writer import Writer

T = TypeVar("T")

_OF_THE_RUN = ("deterministic", "timeout")  # the fields of a Compute that the loop does not decide by itself


class Turns(Generic[T]):
    """What `epochs`, `steps` and `batches` give. It has the length and the attributes of what it stands for."""

    def __init__(self, given: Any, iterate: Callable[[Any], Iterator[T]]) -> None:
        self._given, self._iterate = given, iterate

    def __iter__(self) -> Iterator[T]:
        return self._iterate(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._given, name)


class Run:
    """Makes your own training loop resume exactly after it is killed, and gives it checkpoints and logs.

    Put the loop into its `with` block, and take the epochs and batches from it. The loop stays yours: onward moves
    nothing to a device, and steps no optimizer. On SIGTERM or Ctrl-C the run is saved and the process exits. The same
    command then goes on, at the very batch; a finished run trains nothing, and leaves its last state loaded.

    Args:
        run_dir: The run folder, which may be a URL such as "s3://bucket/run".
        state: All that training changes, by name: modules, optimizers, schedulers and anything else with a
            `state_dict`, tensors, generators, and dicts and lists. Each is restored in place. "model" is what
            `load_weights` gives.
        config: Your own hyperparameters, to be stored as config.yaml and compared on resuming.
        seed: The random seed of all that the loop draws, such as the data order and dropout. None takes the run's
            stored seed, or torch's current one for a new run.
        save_every: The interval between checkpoints. By default it is as short as is cheap, from 15 s to 5 min. One
            is also saved at each new best score and at the end.
        log_every: The logging interval. Each line holds the means since the line before. A bare number counts steps.
        monitor: The logged value that ranks the checkpoints, such as "accuracy", or "dev/wer" to name its split too.
            By default it is the validation's "loss".
        mode: "min" or "max". By default it follows from the name.
        keep: How many of the best checkpoints to keep, "all", or a `Keep`. By default what the run has kept so far,
            or the best one.
        writers: More loggers, such as `WandB` or `MLflow`, beside metrics.jsonl and TensorBoard's files.
        compute: A `Compute` with a `timeout` or `deterministic`. Devices, precision and sharding are the loop's.
        accept_changes: Resume although the settings, the code or the data differ from those of the run so far.
        progress: Whether to show a progress bar, or lines where there is no terminal.

    Example:
        >>> with onward.Run("runs/mine", {"model": model, "optimizer": optimizer}) as run:
        ...     for epoch in run.epochs(2):
        ...         for inputs, targets in run.batches(batches):
        ...             loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        ...             loss.backward()
        ...             optimizer.step()
        ...             optimizer.zero_grad()
        ...             run.log(loss=loss)
        >>> run.step
        10
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        config: Mapping[str, Any] | None = None,
        seed: int | None = None,
        save_every: int | str | Duration | None = None,
        log_every: int | str | Duration = "50 steps",
        monitor: str | None = None,
        mode: str | None = None,
        keep: int | str | Keep | None = None,
        writers: Sequence[Writer] = (),
        compute: Compute | None = None,
        accept_changes: bool = False,
        progress: bool = True,
    ) -> None:
        if not isinstance(writers, list | tuple) or not isinstance(config, Mapping | None):
            raise UsageError("a Run takes its writers as a list, and its config as a dict, such as vars(arguments)")
        self._seed = None if seed is None else whole_number("seed", seed, least=0)
        self._plan = Plan(
            Entries(state),
            Monitor(monitor, mode),
            _checked(compute),
            steps_or_interval(log_every, "log_every"),
            save_interval(save_every),
            as_keep(keep),
            until=Steps(0),
        )
        self._rehearsed = rehearsal.folder()
        if self._rehearsed is not None:
            run_dir, writers, progress, accept_changes = self._rehearsed, (), False, False
        self._options = Options(folder_to_train_in(run_dir), writers, progress, accept_changes, config)
        self._block: AbstractContextManager[None] | None = None
        self._loops: Loops | None = None
        self._session: Session | None = None
        self._early: list[Line] = []  # what is logged before the first loop
        self._step = 0
        self._limit: Duration | None = None  # an adapter's, where its first loop's length is only an upper bound

    def __enter__(self) -> Self:
        if self._block is not None:
            raise UsageError("a Run serves one `with` block; make another to open its folder again")
        self._block = self._running()
        self._block.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        assert self._block is not None
        return self._block.__exit__(kind, error, traceback)

    @contextmanager
    def _running(self) -> Iterator[None]:
        plan, guard = self._plan, ExitStack()
        with opened(
            self._options, plan.entries.together, self._seed, timeout=timeout_seconds(plan.compute.timeout)
        ) as run:
            _forget_false_start(run)
            self._step = run.checkpoint.step if run.checkpoint else 0
            most_steps = {} if self._rehearsed is None else {"most_steps": rehearsal.STEPS_IN_PASS}
            self._loops = loops = Loops(partial(self._open_session, run, guard), **most_steps)
            try:
                finished = False
                with guard, self._pausing():
                    yield
                    self._finish(run, loops)
                    finished = True
                if not finished and self._session is not None and not self._session.pausing:
                    ending.pause(self._session.core)  # a signal has made the user's code fail
            finally:
                self._step, loops.closed = self.step, True
                self._loops = self._session = loops.session = None
        if self._rehearsed is not None:
            raise SystemExit(0)

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        """Swallows the pause, and whatever goes wrong in the step that is taken after it."""
        try:
            yield
        except (Paused, Exception):
            if self._session is None or not self._session.pausing:
                if self._session is not None:
                    self._session.fail()
                raise

    def _open_session(self, run: Opened, guard: ExitStack, limit: Duration) -> Session:
        plan = self._plan
        plan.until = limit
        _check_intervals(plan)  # by what the loop counts
        plan.until = self._limit or limit
        self._session = session = (Session if self._rehearsed is None else rehearsal.Rehearsal)(run, plan, guard)
        for line in self._early:
            session.add_line(line)
        return session

    def _finish(self, run: Opened, loops: Loops) -> None:
        if loops.session is None and loops.stopped is None:
            if run.before is None:
                raise UsageError(
                    "the block of the Run had no loop over run.epochs, run.steps or run.batches, so nothing was saved"
                )
            loops.started(duration(run.before.until))
        loops.finish()

    def _turns(self, what: str, given: Any) -> Turns[Any]:
        if (loops := self._loops) is None:
            raise outside_the_block(f"run.{what}")
        return Turns(given, lambda items: loops.guarded(getattr(loops, what)(items)))

    def epochs(self, *limits: int) -> Turns[int]:
        """Gives the epochs as `range` would, from the one that the run stands in. A higher limit extends a run.

        The code before that epoch's first batch runs again on resuming, and what it does to the state is undone.
        """
        return self._turns("epochs", _range("epochs", limits))

    def steps(self, *limits: int) -> Turns[int]:
        """Gives the steps as `range` would, from where the run stands, for a loop that fetches its own batches.

        The generators of torch, NumPy and `random` are seeded for each step, so what it draws from them repeats.
        """
        return self._turns("steps", _range("steps", limits))

    @overload
    def batches(self, loader: Iterable[T]) -> Turns[T]: ...

    @overload
    def batches(self, loader: Iterable[T], *, accumulate: int) -> Turns[list[T]]: ...

    def batches(self, loader: Iterable[T], *, accumulate: int | None = None) -> Turns[Any]:
        """Gives the batches of a DataLoader or any iterable, from where the epoch stands. Each is one step.

        An `enumerate` around it goes on from its number too. With `accumulate`, each step is a list of that many
        batches, or of fewer at the loader's end.
        """
        if accumulate is not None:
            return self._turns("batches", Accumulated(loader, whole_number("accumulate", accumulate)))
        return self._turns("batches", loader)

    def log(self, split: str = "train", **values: Any) -> None:
        """Logs numbers, tensors or media by name, without waiting for the device.

        A step's training values are averaged over `log_every`, and over all processes. Those of another split, such as
        "val", are a line at once, and rank the checkpoint by `monitor`; of several processes, the first one's count.
        """
        check_line(split, values)
        beat()
        if self._session is not None:
            self._session.log(split, values)
        elif self._loops is not None:
            self._early.append(line_of(split, values))
        else:
            raise outside_the_block("run.log")

    def save(self) -> None:
        """Asks for a checkpoint before the next step, as when that ends in a long evaluation. Any process may ask."""
        if self._session is not None:
            self._session.wants_save = True
        elif self._loops is None:
            raise outside_the_block("run.save")

    def allow_pause(self) -> None:
        """Lets a signal end the run here, and not only between steps. Call it within a long evaluation.

        That happens only with one process, and if no more than the latest step is unsaved; `save` sees to that.
        """
        beat()
        if self._session is not None:
            self._session.allow_pause()

    @property
    def step(self) -> int:
        """This is the number of steps that are complete. Use it in place of a counter of your own."""
        return self._step if self._session is None else self._session.step


def _forget_false_start(run: Opened) -> None:
    """Begins anew where a script has failed with no step saved, since mending it is no change to a run."""
    if run.before and run.before.status is State.FAILED and run.checkpoint and not run.checkpoint.step:
        run.before = run.checkpoint = None


def _range(what: str, limits: tuple[Any, ...]) -> range:
    try:
        return range(*limits)
    except (TypeError, ValueError):
        given = ", ".join(map(repr, limits))
        raise UsageError(f"run.{what} takes what range does, as in run.{what}(10), and not ({given})") from None


def _checked(compute: Compute | None) -> Compute:
    if not isinstance(compute, Compute | None):
        raise UsageError(f"compute must be onward.Compute(timeout=...), not {compute!r}")
    compute = compute or Compute()
    for field in fields(compute):
        if field.name not in _OF_THE_RUN and getattr(compute, field.name) != field.default:
            raise UsageError(
                f"a Run cannot take Compute's {field.name}, as the loop does that itself; it takes timeout and "
                "deterministic. A Trainer takes all"
            )
    return compute


def _check_intervals(plan: Plan) -> None:
    """Refuses an interval that would never come round."""
    uncounted = (Tokens, Samples, Epochs) if isinstance(plan.until, Steps) else (Tokens,)
    for name, every in (("save_every", plan.save_every), ("log_every", plan.log_every), ("keep", plan.keep.every)):
        if every is not None and all(isinstance(span, uncounted) for span in every.spans()):
            raise UsageError(f"{name} is '{every}', which this loop does not count; give steps or a time")
