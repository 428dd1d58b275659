import pytest
import torch

from treadle.accelerator import graphs


@pytest.mark.parametrize("fault", ["waits for the device", "keeps state in Python"])
def test_a_function_that_cannot_be_replayed_runs_eagerly(fault, kernel_device, caplog):
    def function(x):
        return [x * (x.sum().item() if fault == "waits for the device" else n)]

    cache = graphs.Graphs()
    for n in range(1, 10):
        assert cache.call(function, [torch.tensor([n], device=kernel_device)])[0].tolist() == [n * n]
    assert not cache.working and caplog.text.count("without CUDA graphs") == 1


def test_graphs_last_until_a_tensor_that_they_read_moves(kernel_device):
    cache, weight = graphs.Graphs(), torch.full((1,), 2.0, device=kernel_device)
    for value, recordings in [(2, 1), (3, 1), (4, 2), (5, 2)]:
        weight = weight.clone().fill_(value) if value == 4 else weight.fill_(value)
        cache.keep_if_unmoved([weight])
        (result,) = cache.call(lambda x, weight=weight: [x * weight], [torch.ones(1, device=kernel_device)])
        assert (result.item(), cache.recordings) == (value, recordings)
