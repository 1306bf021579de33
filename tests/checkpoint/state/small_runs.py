"""A tiny model and its optimizer, trained for a few steps, to be saved and compared."""

import torch
from torch import nn

from pydist import load_state
from tests.models import assert_same


def small(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 1))


def learn(model, optimizer, steps):
    for step in steps:
        model(torch.ones(3, 5).cumsum(1).sin() + step).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(steps, seed=0, kind=torch.optim.AdamW):
    optimizer = kind((model := small(seed)).parameters())
    learn(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer, "step": steps}


def assert_is(state, wanted):
    assert_same(state["model"].state_dict(), wanted["model"].state_dict())
    ours, theirs = (x["optimizer"].state_dict() for x in (state, wanted))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def loaded(folder):
    return (state := trained(0, 9)) | load_state(folder, state)
