"""A codec that is added to the table gets the calls that `Codec` lists, in that order."""

import torch

import pydist
from pydist.reshard.codecs import builtin
from pydist.reshard.codecs.codec import Codec

CALLS = ["serves", "transform", "check", "reset", "stage", "encoder", "finish"]


def test_a_new_codec_needs_only_its_entry(monkeypatch):
    calls = []

    def recorded(name):
        def method(self, *arguments, **options):
            calls.append(name)
            return getattr(Codec, name)(self, *arguments, **options)

        return method

    recording = type("Recording", (Codec,), {name: recorded(name) for name in CALLS})
    monkeypatch.setattr(builtin, "CODECS", [recording, *builtin.CODECS])
    source, target = {"w": torch.arange(4.0)}, {"w": torch.zeros(4)}
    layout = pydist.layout_of(source)
    with pydist.Resharder(pydist.plan_reshard(layout, layout)) as sync:
        sync.run(source, target)
        assert calls == CALLS
        calls.clear()
        sync.run(source, target)
        assert calls == [name for name in CALLS if name != "encoder"]
    assert target["w"].equal(source["w"])
