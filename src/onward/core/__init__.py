"""The core that every way in runs on. It knows nothing of objectives, validation or hooks.

A way in goes through these steps:

1. `opening.opened` holds the signals, the watchdog and the folder, and finds what is stored there.
2. It builds its `Workload` around a `Core`, which has the clock, the batches, the logs and the saving.
3. `start.restore` compares the run with the stored one and loads the checkpoint; `start.begin` proves the start.
4. Within `ending.guarded`, it takes steps: `Core.take_batches`, its own work, `Core.count_step`, `Core.settle`. Where
   `proof.due` holds, it gives `Core.prove_step` a reading of its work; on `proof.Again` it begins once more.
5. `ending.finish` or `ending.pause` records how it has ended.
"""
