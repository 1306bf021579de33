"""A long publish, and a long load of a version, show how far they have got."""

from collections import Counter
from contextlib import contextmanager

import pydist
from pydist.reshard.executor import progress
from tests.checkpoint.publishing.versions import WHOLE, publish, steps


def test_each_bar_ends_at_its_total(tmp_path, monkeypatch):
    totals, done = Counter(), Counter()

    @contextmanager
    def drawing(label, total_bytes, shown):
        assert shown is None, "it should appear by itself, and only on a terminal"
        totals[label] += total_bytes
        yield lambda nbytes: done.update({label: nbytes})

    monkeypatch.setattr(progress, "_drawing", drawing)
    reports = publish(tmp_path, versions := steps(2))
    pydist.load_checkpoint(tmp_path, WHOLE)

    model_bytes = sum(tensor.nbytes for tensor in versions[0].values())
    assert done == totals
    assert (done["publish: compare"], done["fetch"]) == (2 * model_bytes, model_bytes)
    assert model_bytes < done["publish: write"] < sum(report.nbytes for report in reports)
