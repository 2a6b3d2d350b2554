"""Tries a loader's `state_dict` further into its data than a rehearsal goes, since a buffer must fill to be lost."""

import time
from contextlib import closing
from itertools import islice

from onward.data.seeking import StatefulSource
from onward.data.source import DataPosition
from onward.data.stream import Stream

_MOST_BATCHES = 2000
_MOST_SECONDS = 2


def resume_further_on(stream: Stream) -> None:
    """The source warns of what it finds, as it would in a real run."""
    stream.close()
    for source in (reader.source for reader in stream.readers if isinstance(reader.source, StatefulSource)):
        position, deadline = DataPosition(), None
        with closing(source.read(DataPosition())) as batches:
            for number, (_, last, bookmark) in enumerate(islice(batches, _MOST_BATCHES), 1):
                deadline = deadline or time.monotonic() + _MOST_SECONDS
                if last or time.monotonic() > deadline:
                    break
                if number & (number - 1) == 0:  # a power of two, so as not to end up in the last buffer alone
                    position = DataPosition(batch=number, loader_state=bookmark)
        with closing(source):
            source.catch_up(position, lambda: False)
