"""Evolve a PyTorch module to tell two spirals apart, by its accuracy, which has no gradient.

python examples/evolve_torch.py
roving run --on TARGET -- python examples/evolve_torch.py
"""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from roving import rl


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    label = torch.arange(count) % 2
    radius = 0.3 + 1.7 * torch.rand(count)
    angle = 3 * radius + torch.pi * label
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), label


class Accuracy:
    """Each worker gets a copy, once, with its own model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @torch.no_grad()
    def __call__(self, parameters) -> torch.Tensor:
        vector_to_parameters(torch.from_numpy(parameters), self.model.parameters())
        points, labels = spirals(256)  # Both sides of a direction draw the same points.
        return (self.model(points).argmax(dim=1) == labels).float().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)
    )
    accuracy = Accuracy(model)
    start = parameters_to_vector(model.parameters()).detach().numpy()
    print(f"Accuracy before: {accuracy(start):.0%}")
    result = rl.maximize(accuracy, start, iterations=400, until=1.0, directions=48, step_size=0.15)
    print(f"Accuracy after {len(result.metrics)} iterations: {accuracy(result.x):.0%}")
