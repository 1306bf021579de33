"""Changes a folder's files at random, and checks that a reader succeeds or refuses, within a cap.

Most changes keep a file well formed, with its checksums mended, so that they reach the code behind
the first check. `FUZZ_EXAMPLES=5000` tries more, and `FUZZ_SEED=7` others than CI's.
"""

import hashlib
import io
import json
import os
import pickle
import pickletools
import random
import resource
import shutil
import signal
import traceback
import warnings
import zipfile
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import safetensors.numpy as safetensors
from numpy import frombuffer

from pydist import PydistError
from tests import ranks

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "30"))
SEED = os.environ.get("FUZZ_SEED", "0")
SPARE_BYTES = 512 << 20
CPU_SECONDS = 20
"""Far more than any example takes, and unaffected by how busy the machine is."""
NUMBERS = [0, 1, 2, 3, -1, 7, 255, 1 << 20, (1 << 31) - 1, 1 << 33, 1 << 47, 1 << 63, -(1 << 70)]
OTHERS = [None, True, 0.5, float("nan"), "", "..", "a/b", "\0", [], [0], [[]], {}, {"a": 1}]
_SCALAR_OPCODES = ("INT", "LONG1", "FLOAT", "UNICODE", "NONE", "NEWTRUE", "NEWFALSE", "GET")


class Overran(BaseException):
    """No `except Exception` of a reader's catches this."""


@contextmanager
def capped():
    """In a process of its own. Only so much more memory and time are left for the block."""

    def overrun(*_):
        raise Overran

    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + SPARE_BYTES, before[1]))
    signal.signal(signal.SIGVTALRM, overrun)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def ran_out_of_memory(error):
    """Whether an error only wraps the failure of an allocation."""
    while error is not None:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def _any_value(draw):
    return draw.choice(draw.choice([NUMBERS, OTHERS]))


def _changed_bytes(data, draw):
    at = draw.randrange(len(data) + 1)
    length = draw.choice([1, 1, 2, 8, 64])
    return draw.choice(
        [
            data[:at],
            data[:at] + draw.randbytes(length) + data[at + length :],
            data[:at] + b"\xff" * length + data[at + length :],
            data[:at] + data[at + length :],
        ]
    )


def _changed_pickle(data, draw):
    """One value is replaced: by an odd one, or by another from the same pickle."""
    operations = list(pickletools.genops(data))
    spans = [
        (begin, end)
        for (opcode, _, begin), (_, _, end) in pairwise(operations)
        if any(part in opcode.name for part in (*_SCALAR_OPCODES, "EMPTY", "GLOBAL"))
    ]
    if not spans or draw.random() < 0.1:
        return _changed_bytes(data, draw)
    begin, end = draw.choice(spans)
    if draw.random() < 0.3:
        new = data[slice(*draw.choice(spans))]
    else:
        new = pickletools.optimize(pickle.dumps(_any_value(draw), 2))[2:-1]
    return data[:begin] + new + data[end:]


def _changed_archive(data, draw):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(changed, "w") as new:
        for name in old.namelist():
            entry = old.read(name)
            new.writestr(name, _changed_pickle(entry, draw) if name.endswith(".pkl") else entry)
    return changed.getvalue()


def _changed_value(value, draw):
    """A JSON value, in which one item at any depth is replaced, dropped or repeated."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        return json.dumps(_changed_value(json.loads(value), draw))
    if not (isinstance(value, dict | list) and value) or draw.random() < 0.08:
        return _any_value(draw)
    changed = value.copy()
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = draw.choice(keys)
    chance = draw.random()
    if chance < 0.05:
        del changed[key]
    elif chance < 0.1:
        changed[key] = value[draw.choice(keys)]
    else:
        changed[key] = _changed_value(value[key], draw)
    return changed


def signed(record):
    """The JSON of a manifest or of a state's listing, with its checksum made right."""
    if isinstance(record, dict) and record.pop("checksum", None):
        text = json.dumps(record, sort_keys=True, separators=(",", ":"))
        record["checksum"] = hashlib.sha256(text.encode()).hexdigest()
    if isinstance(record, dict) and record.pop("sha256", None):
        body = json.dumps(record).encode()[:-1]
        return body + f', "sha256": "{hashlib.sha256(body).hexdigest()}"}}\n'.encode()
    return json.dumps(record).encode()


def _changed_header(data, draw):
    end = 8 + int.from_bytes(data[:8], "little")
    text = json.dumps(_changed_value(json.loads(data[8:end]), draw)).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def _changed_values(file, draw):
    """A state's file of values is named after its digest, so the listing changes with it."""
    arrays = safetensors.load(file.read_bytes())
    packed = _changed_value(json.loads(arrays["json"].tobytes()), draw)
    data = safetensors.save(arrays | {"json": frombuffer(json.dumps(packed).encode(), "u1")})
    new_file = file.with_stem(hashlib.sha256(data).hexdigest()[: len(file.stem)])
    listing = file.with_name("state.json")
    record = json.loads(listing.read_text().replace(file.name, new_file.name))
    return {new_file: data, listing: signed(record)}


def _changes_for(file, draw):
    """The new contents of one file, and of any that must change with it."""
    data = file.read_bytes()
    if draw.random() < 0.1 or file.suffix == ".distcp":
        return {file: _changed_bytes(data, draw)}
    if file.suffix == ".values":
        return _changed_values(file, draw)
    if file.suffix == ".json":
        return {file: signed(_changed_value(json.loads(data), draw))}
    if file.suffix == ".safetensors":
        return {file: _changed_header(data, draw)}
    if file.name.endswith(".metadata"):
        return {file: _changed_pickle(data, draw)}
    return {file: (_changed_archive if data.startswith(b"PK") else _changed_bytes)(data, draw)}


def _fault_of(read, folder):
    """None if the folder was read, "refused", or else what went wrong."""
    try:
        with capped():
            read(folder)
    except (Exception, Overran) as error:
        if isinstance(error, PydistError) and not ran_out_of_memory(error):
            return "refused"
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name in ("load_state_dict", "__setstate__") for frame in frames):
            return "refused"  # By the object that was to take the values, and in its own words.
        own = [frame for frame in frames if "/pydist/" in frame.filename][-3:]
        places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in own)
        return f"{places}: {error!r:.200}"
    return None


def _fuzz(rank, folder, patterns, read):
    warnings.simplefilter("ignore")
    read(folder)
    draw = random.Random(f"{SEED} {folder.name}")
    files_by_pattern = [sorted(folder.rglob(pattern)) for pattern in patterns]
    assert all(files_by_pattern)
    outcomes = {}
    for example in range(EXAMPLES):
        changes = _changes_for(draw.choice(draw.choice(files_by_pattern)), draw)
        originals = {file: file.read_bytes() for file in changes if file.exists()}
        for file, data in changes.items():
            file.write_bytes(data)
        fault = _fault_of(read, folder)
        outcomes.setdefault(fault, f"example {example}, {next(iter(changes)).name}")
        for file in changes:
            file.unlink()
        for file, data in originals.items():
            file.write_bytes(data)
    return outcomes


def fuzz_folder(folder, tmp_path, patterns, read):
    """Try `read` on changed copies of a folder. Each pattern's files are changed as often."""
    copy = shutil.copytree(folder, tmp_path / "fuzzed" / folder.name)
    (outcomes,) = ranks.run(1, _fuzz, copy, patterns, read, group=None, seconds=120 + EXAMPLES)
    assert outcomes.pop("refused", None), "no change was noticed"
    outcomes.pop(None, None)
    assert not outcomes, "\n".join(f"{where}: {fault}" for fault, where in outcomes.items())
