"""Signs of progress, for the watchdog.

The count is the process's and not a run's, so that an evaluation or a prediction inside a hook is progress too.
"""

beats = 0


def beat() -> None:
    global beats
    beats += 1
