"""The calls into `torch.cuda`, against mocks with the installed signatures."""

from unittest import mock

import pytest
import torch

from canter.replay.cuda import driver


@pytest.fixture
def cuda(monkeypatch):
    calls = mock.Mock()
    for name in ("CUDAGraph", "device", "stream", "synchronize", "empty_cache", "graph_pool_handle", "current_device"):
        fake = mock.create_autospec(getattr(torch.cuda, name))
        calls.attach_mock(fake, name)
        monkeypatch.setattr(torch.cuda, name, fake)
    calls.stream.return_value = mock.MagicMock()
    for manager in (calls.stream.return_value, calls.device.return_value):
        manager.__exit__.return_value = False
    monkeypatch.setattr(driver, "_capture_stream", lambda _: "side")
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", calls.end_pool, raising=False)
    return calls


def test_graphs_share_a_pool_and_are_captured_on_a_side_stream_but_not_launched(cuda):
    graph = cuda.CUDAGraph.return_value
    launches = driver.Driver(torch.device("cpu")).capture([cuda.first, cuda.second])
    names = [call[0].removeprefix("CUDAGraph().") for call in cuda.mock_calls]
    kept = [name for name in names if name in ("capture_begin", "capture_end", "reset", "replay", "first", "second")]
    assert " ".join(kept[3:]) == "capture_begin first capture_end capture_begin second capture_end"
    assert "synchronize" in names[-names[::-1].index("capture_end") :]
    assert kept[2] == "reset" and launches == [graph.replay] * 2
    shared = mock.call(pool=cuda.graph_pool_handle.return_value, capture_error_mode="thread_local")
    assert graph.capture_begin.call_args_list[1:] == [shared] * 2
    cuda.stream.assert_called_once_with("side")


def test_a_rejected_capture_raises_its_cause_and_leaves_nothing_capturing(cuda):
    graph = cuda.CUDAGraph.return_value
    graph.capture_end.side_effect = [None, RuntimeError("a previous error during capture"), None]
    with pytest.raises(RuntimeError, match="not permitted"):
        driver.Driver(torch.device("cpu")).capture([mock.Mock(side_effect=RuntimeError("not permitted"))])
    assert graph.capture_begin.call_count == graph.capture_end.call_count == 3
    assert cuda.end_pool.called and cuda.stream.return_value.__exit__.called and not driver._one_capture.locked()
