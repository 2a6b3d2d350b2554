"""The same training, written for each library.

onward has its defaults, in a run folder: logs, TensorBoard, checkpoints, and progress as it is shown without a
terminal. The others log and save nothing. Each loop imports its library itself, so that memory can be compared.
"""

from functools import partial

from jobs import Chunks


def by_hand(work):
    model, optimizer, device, step = work.model, work.optimizer, work.device, 0
    while True:
        carry = None
        for x, y in work.data:
            optimizer.zero_grad()
            loss, carry = work.loss(model, x.to(device), y.to(device), carry)
            loss.backward()
            optimizer.step()
            step += 1
            if step == work.steps:
                return


def with_onward(work, objective=None, hooks=(), **compute):
    import onward
    from onward import Compute, Objective, Review, Trainer

    def review(model, batch, ctx):
        loss, carry = work.loss(model, *batch, ctx.carry)
        return Review(loss=loss, carry=carry)

    data = work.data
    Trainer(
        work.model,
        Objective(review, work.optimizer, **(objective or {})),
        onward.chunked([(data.inputs, data.targets)], data.size) if isinstance(data, Chunks) else data,
        until=f"{work.steps} steps",
        hooks=hooks,
        compute=Compute(work.device, **compute),
    ).fit(work.folder)


def tuned(work):
    with_onward(work, tune=True)


def with_methods(work):
    """All the timed steps lie on the pruning ramp of a longer run, whose masks change every 20 steps."""
    from onward import EMA, Cosine, Prune

    with_onward(work, {"clip": 1.0, "schedule": Cosine("3000 steps")}, [EMA(), Prune(0.8, end="2000 steps")])


def lightning_module(work, logs):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.state = work.model, [None]  # a list, as setting a module's attribute is slow

        def training_step(self, batch, number):
            loss, self.state[0] = work.loss(self.model, *batch, self.state[0] if number else None)
            if logs:
                self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return work.optimizer

    return Module()


def with_lightning(work, logs=False):
    """`barebones` is Lightning's own switch for comparisons of speed: no logger, bar, summary or checkpoints.

    It also turns `self.log` off, so a module that logs gets the same switches one by one.
    """
    import lightning

    off = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    options = off if logs else {"barebones": True}
    lightning.Trainer(
        accelerator=work.device, devices=1, max_steps=work.steps, default_root_dir=work.folder, **options
    ).fit(lightning_module(work, logs), work.data)


def through_onward(work, logs=False):
    from onward import Compute, from_lightning

    module = lightning_module(work, logs)
    from_lightning(module, work.data, until=f"{work.steps} steps", compute=Compute(work.device)).fit(work.folder)


def with_ignite(work):
    """A bare engine around a step function, without handlers."""
    from ignite.engine import Engine

    model, optimizer, device, length, carry = work.model, work.optimizer, work.device, len(work.data), None

    def step(engine, batch):
        nonlocal carry
        x, y = batch
        optimizer.zero_grad()
        first = engine.state.iteration % length == 1
        loss, carry = work.loss(model, x.to(device), y.to(device), None if first else carry)
        loss.backward()
        optimizer.step()

    Engine(step).run(work.data, max_iters=work.steps)


def with_accelerate(work):
    """The loop of its quick tour: `prepare`, and `accelerator.backward`."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=work.device == "cpu")
    model, optimizer, data = accelerator.prepare(work.model, work.optimizer, work.data)
    unprepared, step = isinstance(data, Chunks), 0
    while True:
        carry = None
        for x, y in data:
            if unprepared:
                x, y = x.to(work.device), y.to(work.device)
            optimizer.zero_grad()
            loss, carry = work.loss(model, x, y, carry)
            accelerator.backward(loss)
            optimizer.step()
            step += 1
            if step == work.steps:
                return


PEERS = {"Lightning": with_lightning, "Ignite": with_ignite, "Accelerate": with_accelerate}
LOOPS = {
    "by hand": by_hand,
    "by hand again": by_hand,  # its ratio is the method's own error
    "onward": with_onward,
    "tuned": tuned,
    "methods": with_methods,
    "from_lightning": through_onward,
    "from_lightning with self.log": partial(through_onward, logs=True),
    "Lightning with self.log": partial(with_lightning, logs=True),
    **PEERS,
}
