"""A small model's weights over several steps, and how tests publish them and read them back."""

import pydist
from pydist import Publisher, TorchLayout
from tests.delta import stepped
from tests.fp8 import realistic
from tests.models import spec, weights

MODEL = spec(hidden_size=128, intermediate_size=256, head_dim=32, dtype="bfloat16")
WHOLE = TorchLayout(model=MODEL)


def steps(count, model=MODEL):
    """The largest value stays as it is, since its neighbour is no number."""
    found = [realistic(model) if model.numel > 1 << 20 else weights(model)]
    for seed in range(count - 1):
        moved = stepped(found[-1], seed)
        found.append({name: x.where(x.isfinite(), found[-1][name]) for name, x in moved.items()})
    return found


def publish(place, versions, first=0, layout=WHOLE, **options):
    live = dict(versions[0])
    with Publisher(place, live, layout=layout, **options) as publisher:
        reports = []
        for number, values in enumerate(versions, first):
            live |= values
            reports.append(publisher.publish(number))
    return reports


def keys_in(store):
    return [f"{folder}/{name}" for folder in store.folders() for name in store.files(folder)]


def read(place, revision=None):
    layout = TorchLayout(model=pydist.read_model(place, revision=revision))
    return dict(pydist.load_checkpoint(place, layout, revision=revision))
