"""Jobs die, stall and come back. No sync is ever wrong, and none hangs."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import pydist
from pydist import RankError, Resharder, TorchLayout, VllmLayout
from pydist.shell.collective import Collective
from pydist.shell.mailbox import Mailbox
from tests import ranks
from tests.models import assert_same, expected, spec, weights
from tests.ranks import on_ranks
from tests.reshard.helpers import sides
from tests.reshard.transports import faulty

pytestmark = pytest.mark.slow
SRC, DST = TorchLayout(model=spec(), dp=2, fsdp=True), VllmLayout(model=spec(), tp=2, ranks=[2, 3])
TIMEOUT_SECONDS, HANG_SECONDS = 4, 60


@pytest.mark.parametrize("late", [0, 1])
@on_ranks(2, group=None)
def test_connect_again_inside_the_handler(rank, late):
    def connect():
        port = int(os.environ["MASTER_PORT"])
        return pydist.connect("127.0.0.1", port, rank=rank, world_size=2, timeout=60)

    group = connect()
    try:
        pydist.average([1 if rank == late else "bad"], group=group)
    except (RankError, pydist.PydistError):
        time.sleep(2 * (rank == late))
        group.close()
        group = connect()
    assert pydist.average([rank], group=group) == [0.5]


WORKER = """
import os, pathlib, sys, time, pydist
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# Other nodes count restarts differently, so the count must not matter.
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
if (attempt, rank) == (1, 1):
    time.sleep(8)
    sys.exit("dies before it joins")
with pydist.process_group("gloo", 60):
    mean = pydist.average([rank + attempt])
    if (attempt, rank) == (0, 1):
        os._exit(1)
    pydist.barrier()
    pathlib.Path(sys.argv[1], str(rank)).write_text(str(mean))
"""


def test_a_torchrun_restart_gets_through(tmp_path):
    (script := tmp_path / "worker.py").write_text(WORKER)
    options = ["--nproc-per-node=2", "--max-restarts=2", f"--master-port={ranks.free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["[2.5]"] * 2


def member(pipe, rank, port, transport):
    """Syncs when told to, checks what it got, and reports. Signals itself at a given event."""
    events, fault = itertools.count(), (None, None)

    def tick(*_):
        if next(events) == fault[1]:
            os.kill(os.getpid(), fault[0])

    def ticking(real):
        return lambda *arguments, **options: tick() or real(*arguments, **options)

    for kind, name in ((Collective, "post"), (Mailbox, "post"), (Mailbox, "fetch")):
        setattr(kind, name, ticking(getattr(kind, name)))
    for round_ in range(0, 12, 3):
        faulty.before("send", round_, tick)
    options = {"transport": transport, "staging_bytes": 3000, "timeout": TIMEOUT_SECONDS}
    while True:
        with (
            pydist.connect("127.0.0.1", port, rank=rank, world_size=4, timeout=120) as group,
            Resharder(pydist.plan_reshard(SRC, DST), group=group, **options) as resharder,
        ):
            pipe.send("connected")
            while order := pipe.recv():
                (step, fault), events = order, itertools.count()
                full = weights(spec(), step)
                source, target = sides(SRC, DST, rank, full)
                try:
                    resharder.run(source, target)
                    outcome = "right"
                except RankError as error:
                    outcome = error.destination
                if target is None:
                    assert_same(source, expected(full, SRC, rank))
                elif outcome == "right":
                    assert_same(target, expected(full, DST, rank))
                elif outcome == "untouched":
                    assert all(tensor.isnan().all() for tensor in target.values())
                pipe.send(outcome)


class Jobs:
    """A trainer on ranks 0 and 1, and an engine on ranks 2 and 3."""

    def __init__(self, transport):
        self.port, self.transport, self.processes, self.pipes = ranks.free_port(), transport, {}, {}

    def start(self, rank):
        self.processes[rank], self.pipes[rank] = ranks.start(
            member, rank, self.port, self.transport
        )

    def end(self, rank):
        self.processes[rank].kill()
        self.processes.pop(rank).join()
        self.pipes.pop(rank).close()

    def reply(self, rank):
        assert self.pipes[rank].poll(HANG_SECONDS), f"rank {rank} hangs"
        with suppress(EOFError, ConnectionError):
            return self.pipes[rank].recv()
        return ranks.DIED

    def sync(self, step, victim=None, fault=(None, None)):
        for rank in range(4):
            self.pipes[rank].send((step, fault if rank == victim else (None, None)))
        outcomes = {rank: self.reply(rank) for rank in range(4) if rank != victim}
        if victim is not None:
            # It may stop itself after the others have finished, so one signal is not enough.
            for _ in range(10 * HANG_SECONDS):
                if self.pipes[victim].poll(0.1):
                    break
                with suppress(ProcessLookupError):
                    os.kill(self.processes[victim].pid, signal.SIGCONT)
            outcomes[victim] = self.reply(victim)
        return outcomes

    def come_back(self, dice, gone):
        for rank in gone:
            self.end(rank)
        for rank in dice.sample(range(4), 4):
            self.start(rank) if rank in gone else self.pipes[rank].send(None)
            time.sleep(dice.choice([0, 0, 0.2]))
        assert [self.reply(rank) for rank in range(4)] == ["connected"] * 4


@pytest.mark.parametrize("transport", [pytest.param("p2p", marks=pytest.mark.wide), "shared"])
def test_random_kills_stalls_and_restarts(transport):
    dice = random.Random(f"{os.environ.get('FAULT_SEED', 0)} {transport}")
    jobs, steps, seen = Jobs(transport), itertools.count(1), set()
    before = ranks.shared_memory_files()
    try:
        for rank in range(4):
            jobs.start(rank)
        assert [jobs.reply(rank) for rank in range(4)] == ["connected"] * 4
        for kind in dice.sample([signal.SIGKILL] * 12 + [signal.SIGSTOP] * 3, 15):
            # A first sync sets its links up, and so has more events than a later one.
            clean = dice.choice([0, 1, 3])
            for _ in range(clean):
                assert set(jobs.sync(next(steps)).values()) == {"right"}
            victim, event = dice.randrange(4), dice.randrange(20 if clean else 90)
            outcomes = jobs.sync(next(steps), victim, (kind, event))
            print(f"{kind.name} of rank {victim} at event {event}: {outcomes}")
            gone = {rank for rank, outcome in outcomes.items() if outcome == ranks.DIED}
            assert gone <= ({victim} if kind == signal.SIGKILL else set())
            seen |= set(outcomes.values())
            jobs.come_back(dice, gone | {victim ^ 1} if gone and dice.random() < 0.5 else gone)
            assert set(jobs.sync(next(steps)).values()) == {"right"}
            jobs.come_back(dice, set())
    finally:
        for rank in list(jobs.processes):
            jobs.end(rank)
    assert seen >= {"untouched", "partial", ranks.DIED}
    assert ranks.shared_memory_files() <= before
