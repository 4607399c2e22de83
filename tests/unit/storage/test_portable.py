import torch

from odet.storage.checkpoints import portable
from odet.virtual_gpu import virtual_gpu


def test_saving_from_the_virtual_gpu_takes_no_second_copy():
    with virtual_gpu():
        moment = torch.arange(6.0).view(2, 3).T.cuda()
        saved = portable(moment, "optimizer")
        assert (saved.is_cpu, moment.is_cuda, saved.data_ptr()) == (True, True, moment.data_ptr())
        assert saved.tolist() == moment.tolist()
