"""PyTorch's DistributedDataParallel. However many replicas share the batches, the weights agree.

python torch_ddp.py
roving run --replicas 4 -- python torch_ddp.py
"""

import os

import torch
from torch import distributed, nn

import roving

STEPS, BATCH = 100, 48


def main():
    torch.manual_seed(0)  # Every replica draws the same batches, and takes its share of each.
    network = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
    model, rank, size = network, 0, 1
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(network)
        rank, size = distributed.get_rank(), distributed.get_world_size()
    if BATCH % size:
        raise SystemExit(f"{size} replicas cannot share a batch of {BATCH} equally.")

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(1, STEPS + 1):
        x = torch.randn(BATCH, 4)[rank::size]
        loss = nn.functional.mse_loss(model(x), x.sin().sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()  # This averages the replicas' gradients.
        optimizer.step()
        if rank == 0:
            roving.log(step=step, loss=loss.item())

    # One write keeps the line whole where torchrun's processes share an output.
    print(f"Rank {rank} of {size} ends with a loss of {loss.item():.3f} on its share.\n", end="")
    if rank == 0:
        torch.save(network.state_dict(), roving.run_dir() / "weights.pt")
    if distributed.is_initialized():
        distributed.barrier()  # The group ends with rank 0, so it waits for the rest.
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
