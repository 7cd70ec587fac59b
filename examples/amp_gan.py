"""Trains a small GAN under apex.amp: two models, two optimizers and two losses, each with its own scale.

The real data are points on a circle, so the generator's progress is its points' distance from that circle.
"""

import argparse
import math

import torch
from torch import Tensor, nn

from apex import amp
from apex.optimizers import FusedAdam

NOISE, WIDTH, BATCH, RADIUS = 8, 32, 64, 2.0


def real_points(device: str) -> Tensor:
    angles = 2 * math.pi * torch.rand(BATCH, device=device)
    return RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1)


def layers(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    devices = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--opt-level", choices=["O0", "O1", "O2", "O3"], default="O1", help="the kind of precision")
    parser.add_argument("--steps", type=int, default=2000, help="how long to train")
    parser.add_argument("--device", choices=devices, default=devices[-1], help="where to train")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; give a number above 0")
    return options


def main(arguments: list[str] | None = None) -> list[float]:
    """Returns the distances that it prints."""
    options = parse_arguments(arguments)
    device = options.device
    torch.manual_seed(0)
    generator = layers(NOISE, 2).to(device)
    discriminator = layers(2, 1).to(device)
    optimizer_g = FusedAdam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    optimizer_d = FusedAdam(discriminator.parameters(), lr=4e-3, betas=(0.5, 0.999))
    [generator, discriminator], [optimizer_g, optimizer_d] = amp.initialize(
        [generator, discriminator], [optimizer_g, optimizer_d], opt_level=options.opt_level, num_losses=2
    )
    criterion = nn.BCEWithLogitsLoss()  # BCELoss works too, but a 16-bit sigmoid saturates and drags the scale down
    real, fake = torch.ones(BATCH, 1, device=device), torch.zeros(BATCH, 1, device=device)

    distances = []
    for step in range(options.steps):
        points = generator(torch.randn(BATCH, NOISE, device=device))

        optimizer_d.zero_grad()
        loss_d = criterion(discriminator(real_points(device)), real) + criterion(discriminator(points.detach()), fake)
        with amp.scale_loss(loss_d, optimizer_d, loss_id=0) as scaled_loss:
            scaled_loss.backward()
        optimizer_d.step()

        optimizer_g.zero_grad()
        loss_g = criterion(discriminator(points), real)
        with amp.scale_loss(loss_g, optimizer_g, loss_id=1) as scaled_loss:
            scaled_loss.backward()
        optimizer_g.step()

        if step % max(options.steps // 10, 1) == 0 or step == options.steps - 1:
            distances.append((points.float().norm(dim=1) - RADIUS).abs().mean().item())
            print(f"step {step:5}  loss D {loss_d:.3f}  loss G {loss_g:.3f}  distance from circle {distances[-1]:.3f}")
    return distances


if __name__ == "__main__":
    main()
