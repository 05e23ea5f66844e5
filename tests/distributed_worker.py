"""One rank of test_scale.py's torchrun: trains on its share of a batch, and checks the weights."""

import copy
import os

import torch
import torch.distributed as dist
from support import assert_uses_fused_op
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import seqext


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 6, 2, bidirectional=True, proj_size=3)
        self.gru, self.cell = nn.GRU(6, 5), nn.RNNCell(5, 3)

    def forward(self, x):
        state = None
        for step in self.gru(self.lstm(x)[0])[0]:
            state = self.cell(step, state)
        return state.square().mean()


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    for x in batches:
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def convert_shards(model):
    seqext.convert(shard(model))
    assert isinstance(model.gru, FSDPModule) and isinstance(model.gru, seqext.GRU)
    return model


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    torch_module, batches = Model().double(), torch.randn(3, 4, 6, 5, dtype=torch.float64)
    expected = train(copy.deepcopy(torch_module), batches)
    wrappers = {
        "DDP": lambda model: nn.parallel.DistributedDataParallel(seqext.convert(model)),
        "FSDP2": lambda model: shard(seqext.convert(model)),
        "converted FSDP2": convert_shards,
    }
    for name, wrap in wrappers.items():
        model = wrap(copy.deepcopy(torch_module))
        with assert_uses_fused_op():
            weights = train(model, batches.chunk(2, 2)[dist.get_rank()])
        torch.testing.assert_close(weights, expected)
        print(f"{name} agrees on rank {dist.get_rank()}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # torch's caches keep gloo's threads alive, and one that wants the GIL during shutdown aborts.
    os._exit(0)
