"""What a trainer and an engine say to each other, against the record of this protocol version.

After a change, raise `PROTOCOL`, and record it with `python -m tests.compatibility.test_protocol`.
The record of the version before can then be deleted.
"""

import json
import os
from unittest import mock

import pytest

import pydist
from pydist.core.job.messages import PROTOCOL
from pydist.shell.collective import Collective
from tests import ranks
from tests.engines import toy
from tests.models import REFERENCE

RECORD = REFERENCE / "protocols" / f"{PROTOCOL}.json"


def form(value):
    """A message without its numbers and its texts, which differ from run to run."""
    if isinstance(value, dict):
        return {key: form(each) for key, each in value.items()}
    return list(map(form, value[:12])) if isinstance(value, list) else type(value).__name__


def converse(rank):
    group = pydist.connect("127.0.0.1", int(os.environ["MASTER_PORT"]), rank=rank, world_size=2)
    said, count, order = [], Collective._spread_votes, toy._Client.send

    def counted(channel, ballot):
        if channel.group not in (group, None):
            votes = {topic: json.loads(next(iter(x))) for topic, x in ballot.votes.items()}
            said.append([channel.name, form(votes)])
        count(channel, ballot)

    def ordered(client, given):
        status = order(client, given)
        orders.append([given.name, *(form(x.model_dump(mode="json")) for x in (given, status))])
        return status

    orders = []
    with (
        mock.patch.object(Collective, "_spread_votes", counted),
        mock.patch.object(toy._Client, "send", ordered),
    ):
        if rank:
            toy.Engine(toy.values(0)).serve(group)
        else:
            with toy.connected(group, toy.values(1)) as engines:
                engines.update(version=1, verify=True)
    return orders + said


def conversation():
    return dict(zip(("trainer", "worker"), ranks.run(2, converse, group=None), strict=True))


@pytest.mark.slow
def test_it_is_as_recorded():
    assert conversation() == json.loads(RECORD.read_text())


if __name__ == "__main__":
    from tests.compatibility import test_protocol

    sides = test_protocol.conversation().items()
    blocks = (f'"{side}": [\n' + ",\n".join(map(json.dumps, said)) + "\n]" for side, said in sides)
    with RECORD.open("x") as file:
        file.write("{\n" + ",\n".join(blocks) + "\n}\n")
