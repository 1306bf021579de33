"""Trains and evaluates a small classifier with pydist's helpers, on any number of processes.

python examples/train_ddp.py --save weights.pt
torchrun --nproc-per-node 3 examples/train_ddp.py --load weights.pt --epochs 0

With `--checkpoints runs/spirals`, or a bucket's URL, each epoch is saved, and a later run goes on
from the last one.
"""

import argparse
from contextlib import ExitStack

import torch
from torch import nn
from torch.utils.data import TensorDataset

import pydist
from pydist.nn import to_device


def spirals(samples: int, seed: int) -> TensorDataset:
    """Three interleaved arms. Every rank makes the same data."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (samples,), generator=generator)
    radius = torch.rand(samples, generator=generator)
    angle = 2.1 * labels + 4 * radius + 0.2 * torch.randn(samples, generator=generator)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), labels)


@torch.no_grad()
def evaluate(model: nn.Module, data: TensorDataset) -> dict[str, float]:
    """The loss and accuracy over all ranks.

    It takes the bare model, since ranks run unequal numbers of batches, which DDP cannot.
    """
    loss = 0.0
    correct = 0
    seen = 0
    for batch in pydist.loader(data, batch_size=32):
        points, labels = to_device(batch, pydist.get_device())
        logits = model(points)
        loss += sum(nn.functional.cross_entropy(logits, labels, reduction="none").tolist())
        correct += int((logits.argmax(dim=1) == labels).sum())
        seen += len(labels)
    return pydist.average({"loss": loss / max(seen, 1), "accuracy": correct / max(seen, 1)}, seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--load", help="start from these weights")
    parser.add_argument("--save", help="write the trained weights here")
    parser.add_argument(
        "--checkpoints", help="a folder or a bucket's URL to save each epoch to and resume"
    )
    arguments = parser.parse_args()

    with pydist.process_group() as setting, ExitStack() as cleanup:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3)).to(pydist.get_device())
        if arguments.load:
            weights = torch.load(arguments.load, weights_only=True) if setting.is_master else None
            model.load_state_dict(pydist.share(weights))
        trained = pydist.wrap_ddp(model)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
        batches = pydist.loader(spirals(1000, seed=1), shuffle=True, batch_size=32)

        state = {"model": model, "optimizer": optimizer, "data": batches}
        saves = None
        first = 0
        if arguments.checkpoints:
            saves = cleanup.enter_context(pydist.CheckpointManager(arguments.checkpoints, keep=2))
            if saves.latest() is not None:
                first = saves.load(state)["epochs"]

        for epoch in range(first, arguments.epochs):
            for batch in batches:
                points, labels = to_device(batch, pydist.get_device())
                optimizer.zero_grad()
                nn.functional.cross_entropy(trained(points), labels).backward()
                optimizer.step()
            if saves:
                saves.save(epoch + 1, state | {"epochs": epoch + 1})

        result = evaluate(model, spirals(301, seed=2))
        if setting.is_master:
            print(f"loss {result['loss']:.6f} accuracy {result['accuracy']:.6f}")
            if arguments.save:
                torch.save(to_device(model.state_dict(), "cpu"), arguments.save)


if __name__ == "__main__":
    main()
