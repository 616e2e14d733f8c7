"""Training on several processes. Run it with: torchrun --standalone --nproc-per-node 2 examples/distributed.py"""

import hashlib
import os

import torch
from torch import distributed, nn

import millpond


def main() -> None:
    millpond.enable()  # In every process. Nothing else changes.
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(distributed.get_rank())
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(72, 10)
    )
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        images, labels = torch.randn(8, 3, 32, 32, device=device), torch.randint(10, (8,), device=device)
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    if distributed.get_rank() == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
        print(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()}, served {millpond.stats()['served']}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
