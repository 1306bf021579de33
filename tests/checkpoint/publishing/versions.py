"""A small model's weights over several steps, and how tests publish them and read them back."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pydist
from pydist import Publisher, TorchLayout
from pydist.checkpoint.formats.versions import (
    folder_name,
    manifest_bytes,
    manifest_key,
)
from pydist.checkpoint.storage.history import VersionHistory
from pydist.checkpoint.storage.lookup import open_storage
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


def signed(record):
    """A manifest's text with the right checksum, whatever it says."""
    record = {key: value for key, value in record.items() if key != "checksum"}
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    return json.dumps(record | {"checksum": hashlib.sha256(text.encode()).hexdigest()})


def lengthen(place, count):
    """Add manifests with no files, quickly, until the place has `count`.

    The last one is cut, so that the next publisher reads no version and begins with an anchor.
    """
    history = VersionHistory(store := open_storage(place))
    manifests = [history.find(None)]
    while (last := manifests[-1]).number + 1 < count:
        folder = folder_name(last.number + 1, last.version + 1, "0" * 8)
        anchor = manifests[0].anchor if len(manifests) % 50 == 0 else None
        fields = {"folder": folder, "base": last.folder, "anchor": anchor, "patch": {}}
        manifests.append(last.model_copy(update=fields | {"version": last.version + 1}))

    def write(manifest):
        key, data = manifest_key(manifest.number), manifest_bytes(manifest)
        if "://" in str(place):
            store.write(key, [memoryview(data)])
        else:  # With no wait for the disk.
            (store.root / key).write_bytes(data)
            (store.root / manifest.folder).mkdir()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, manifests[1:]))
    store.write(manifest_key(count - 1), [memoryview(b"{")])
