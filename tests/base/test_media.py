"""NumPy arrays that torch does not take as they are."""

import io
import wave

import numpy as np
import PIL.Image
import pytest
from tensorboard.util.tensor_util import make_ndarray

from onward import Audio, Histogram, Image, Review
from tests.support import tensorboard_events, walker

FORMS = {
    "flipped": lambda values: np.flip(np.flip(values).copy()),
    "big-endian": lambda values: values.astype(">f4"),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_array_is_logged_whatever_its_order_in_memory(form, run_dir):
    values = FORMS[form](np.array([[0, 0.2, 1], [1, 0, 0]], np.float32))

    def review(model, batch, ctx):
        media = {"picture": Image(values), "sound": Audio(values[0], 8000), "values": Histogram(values)}
        return Review(model.w + 0, media=media)

    walker("1 step", review=review).fit(run_dir, progress=False)
    events = tensorboard_events(run_dir)
    picture, sound, counts = (
        make_ndarray(events.Tensors(f"train/{name}")[0].tensor_proto)
        for name in ("picture", "sound", "values/histogram")
    )
    assert np.asarray(PIL.Image.open(io.BytesIO(picture[2])).convert("L")).tolist() == [[0, 51, 255], [255, 0, 0]]
    with wave.open(io.BytesIO(sound[0])) as file:
        assert np.frombuffer(file.readframes(9), "<i2") / 32767 == pytest.approx([0, 0.2, 1], abs=1e-4)
    assert [count for count in counts[:, 2] if count] == [3, 1, 2]
