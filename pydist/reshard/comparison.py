"""Compares the two ends of a plan by checksums, at any time, and moves no weight.

Unlike `verification.py`, it is no part of a run. So each receiver is compared with the source and
never with a rank that relays, and its checksums can be taken at another time than the source's.
It serves plans in which no rank is both a source and a destination.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from pydist.copy.scratch import Scratch
from pydist.core.geometry.views import Ints, indices_by_key
from pydist.core.planning.planner import Planner
from pydist.core.planning.rank_work import Flow, RankWork
from pydist.reshard.codecs.builtin import CodecSet
from pydist.reshard.codecs.codec import CodecRequest, Encoder, HostExchange, RunTensors
from pydist.reshard.verification import ends_of, source_name_of, split_members
from pydist.shell.collective import Collective
from pydist.weights.binding.binding import BoundTensors

_SCRATCH_BYTES = 32 << 20


class Comparison:
    """One rank's part in comparing. Its checksums are listed by received transfer.

    Each transfer here is of one tensor, and never a series.
    """

    def __init__(self, plan: Planner, work: RankWork) -> None:
        """`work` is the rank's, with nothing relayed."""
        self._plan = plan
        self._work = work

    @cached_property
    def _received(self) -> Flow:
        return split_members(self._work.flows.received)

    @cached_property
    def _sent(self) -> Flow:
        return split_members(self._work.flows.sent)

    @cached_property
    def _distinct_sent(self) -> tuple[Ints, Ints]:
        """The transfers that are read, and for every one its place among them.

        Replicas get the same boxes, which need to be read only once.
        """
        sent = self._sent
        columns = [sent.views.rows, sent.wire[:, None]]
        if sent.places is not None:
            columns.append(sent.places.rows)
        rows = np.concatenate(columns, axis=1)
        _, firsts, places = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        return firsts, places.reshape(-1)

    def _bind(
        self, src: BoundTensors | None, dst: Mapping[str, Tensor] | None
    ) -> tuple[RunTensors, Encoder]:
        request = CodecRequest(self._plan, work_for=lambda _: self._work)
        run = CodecSet().bind(request, src, dst)
        return run, run.codec.encoder(run, Scratch(_SCRATCH_BYTES))

    @torch.inference_mode()
    def held(self, dst: Mapping[str, Tensor], transfers: Ints | None = None) -> Ints:
        """The checksums of what this rank's destination holds now, in all transfers or in some."""
        run, encoder = self._bind(None, dst)
        flow = self._received if transfers is None else self._received[transfers]
        return encoder.checksums(flow, run.target)

    @torch.inference_mode()
    def expected(self, call: Collective, src: BoundTensors | None) -> Ints:
        """Collective. The checksums that a run from `src` would leave on this rank."""
        preparation: Iterator[HostExchange] = repeat(HostExchange({}, {}))
        with call.all_or_raise() as ballot:
            if src is not None:
                run, encoder = self._bind(src, None)
                preparation = encoder.prepare(run)
                ballot.vote("exchanges", encoder.exchanges)
        for _ in range(max(ballot.values("exchanges", int), default=0)):
            with call.all_or_raise():
                exchange = next(preparation)
            with call.abort_on_error():
                call.swap(exchange.sends.items(), exchange.receives.items())

        sends = []
        with call.all_or_raise():
            next(preparation, None)
            if src is not None and len(self._sent.peer):
                firsts, places = self._distinct_sent
                sums = torch.from_numpy(encoder.checksums(self._sent[firsts], run.source)[places])
                sends = [(peer, sums[rows]) for peer, rows in indices_by_key(self._sent.peer)]

        rows_from = dict(indices_by_key(self._received.peer))
        receives = {peer: torch.from_numpy(np.zeros_like(rows)) for peer, rows in rows_from.items()}
        with call.abort_on_error():
            call.swap(sends, receives.items())
        expected = np.zeros(len(self._received.peer), np.int64)
        for peer, rows in rows_from.items():
            expected[rows] = receives[peer].numpy()
        return expected

    @cached_property
    def signature(self) -> bytes:
        """Equal for two comparisons whose checksums on this rank are of the same boxes."""
        digest = hashlib.sha256("\n".join(self.local_names).encode())
        digest.update(self._received.views.rows.tobytes())
        digest.update(self._received.wire.tobytes())
        return digest.digest()

    @cached_property
    def local_names(self) -> list[str]:
        """For each transfer, the name of the tensor that it fills on this rank."""
        local_tensors = self._work.dst.shard.locals
        locals_filled, _ = ends_of(self._work, self._received)
        return [local_tensors[local].name for local in locals_filled.tolist()]

    def source_name(self, transfer: int) -> str:
        """The name of the source's tensor that a transfer comes from."""
        _, logical = ends_of(self._work, self._received)
        return source_name_of(self._plan.source, logical[transfer])

    @cached_property
    def filled_numel(self) -> dict[str, int]:
        """How many elements of each of this rank's tensors the plan fills."""
        filled = dict.fromkeys(self.local_names, 0)
        for name, numel in zip(self.local_names, self._received.views.numel.tolist(), strict=True):
            filled[name] += numel
        return filled
