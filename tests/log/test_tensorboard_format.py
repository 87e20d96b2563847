import io
import sys

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from canter.common.logger import Figure, HParam, Image, Video, configure


def round_trip(folder, **values):
    logger = configure(folder, ["tensorboard"])
    for key, value in values.items():
        logger.record(key, value, exclude="tensorboard" if key == "excluded" else None)
    logger.dump(7)
    events = EventAccumulator(str(folder)).Reload()  # before closing: a dump must be visible at once
    logger.close()
    return events


def picture(events, tag):
    return PIL.Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string))


def test_numbers_text_and_arrays_go_to_their_own_tabs(tmp_path):
    events = round_trip(
        tmp_path,
        number=np.float32(0.5),
        flag=np.True_,
        loss=torch.tensor(2.0, requires_grad=True),
        text="hello",
        weights=torch.tensor([1.0, 2.0, torch.nan]),
        listed=[1, 2],
        excluded=1,
    )
    scalars = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert scalars == {"number": [(7, 0.5)], "flag": [(7, 1.0)], "loss": [(7, 2.0)]}
    assert events.Tensors("text/text_summary")[0].tensor_proto.string_val == [b"hello"]
    assert events.Tags()["histograms"] == ["weights"]
    assert events.Histograms("weights")[0].histogram_value.sum == 3


def test_images_and_figures_arrive(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    figure = plt.figure(figsize=(2, 1), dpi=50)
    events = round_trip(tmp_path, image=Image(pixels, "HWC"), figure=Figure(figure, close=True))
    np.testing.assert_array_equal(picture(events, "image"), pixels)
    assert picture(events, "figure").size == (100, 50)
    assert not plt.fignum_exists(figure.number)


@pytest.mark.parametrize("as_floats", [False, True])
def test_video_arrives_frame_for_frame_with_clips_side_by_side(tmp_path, as_floats):
    clips = torch.zeros(2, 3, 3, 4, 5, dtype=torch.uint8)
    for time in range(3):
        clips[0, time, time] = 255
        clips[1, time] = 51 * time
    gif = picture(round_trip(tmp_path, video=Video(clips / 255 if as_floats else clips, fps=20)), "video")
    frames = np.array([np.array(frame.convert("RGB")) for frame in PIL.ImageSequence.Iterator(gif)])
    np.testing.assert_array_equal(frames, torch.cat(list(clips), dim=-1).permute(0, 2, 3, 1))
    assert gif.info["duration"] == 50


def test_video_with_channels_last_is_refused_with_the_expected_layout(tmp_path):
    with pytest.raises(ValueError, match=r"\[clip, time, channel, height, width\].*\(1, 2, 8, 8, 3\)"):
        round_trip(tmp_path, video=Video(np.zeros((1, 2, 8, 8, 3)), fps=20))


def test_hyperparameters_join_the_run_that_has_the_curves(tmp_path):
    events = round_trip(tmp_path, hparams=HParam({"gamma": 0.5, "algorithm": "PPO"}, {"return": 0}))
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (settings["gamma"].number_value, settings["algorithm"].string_value) == (0.5, "PPO")
    assert len(list(tmp_path.iterdir())) == 1
    with pytest.raises(ValueError, match="`metric_dict` must not be empty"):
        HParam({"gamma": 0.5}, {})


def test_missing_tensorboard_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match=r"\.\[tensorboard\]"):
        configure(tmp_path, ["tensorboard"])
