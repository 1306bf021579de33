"""The weight-transfer backend inside each vLLM worker.

Nothing here raises. After one worker's exception, vLLM reads every later reply of the others one
call late. Faults reach the trainer through pydist's own group instead, and go to the log.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.logger import init_logger
from vllm.utils.nccl import unpinned_nccl_env

from pydist.core.job.messages import checked
from pydist.engines import door
from pydist.engines.feed import Feed
from pydist.engines.vllm_model import VllmModel

_logger = init_logger("vllm.pydist")


class Worker(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = update_info_cls = dict
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._receiver = VllmModel(self.model, self.vllm_config, self.device)
        self._cleanup = ExitStack()
        self._joined: tuple[door.Invitation, dist.Store, Feed] | None = None

    def _rank(self, invitation: door.Invitation) -> int:
        parallel = self.parallel_config
        if parallel.distributed_executor_backend == "external_launcher":
            return invitation.first
        place: int = parallel.data_parallel_index * parallel.world_size + parallel.rank
        return invitation.first + place

    @contextmanager
    def _logged(self) -> Iterator[None]:
        try:
            if self.device.type != "cpu":  # In the trainer's process, this is a new thread.
                torch.accelerator.set_device_index(self.device)
            with unpinned_nccl_env():
                yield
        except Exception:
            _logger.exception("pydist has lost the trainer's connection")
            self.shutdown()

    def init_transfer_engine(self, info: dict[str, Any]) -> None:
        self.shutdown()
        with self._logged(), set_current_vllm_config(self.vllm_config):
            invitation = checked(info, door.Invitation, 0)
            room = door.room(door.reach(invitation.address, invitation.port), invitation)
            room.set(f"here/{self._rank(invitation)}", "1")
            connection = door.enter(room, invitation, self._rank(invitation))
            self._cleanup.callback(connection.close)
            feed = Feed(connection, invitation, None, self._receiver)
            self._cleanup.callback(feed.close)
            self._joined = invitation, room, feed

    def start_weight_update(self) -> None:
        self._receiver.is_open = True

    def receive_weights(self, info: dict[str, Any]) -> None:
        if self._joined is None or info.get("token") != self._joined[0].token:
            return
        invitation, room, feed = self._joined
        writes = self._receiver.writes
        with self._logged():
            try:
                feed.run(None, bool(info.get("verify")))
            except Exception:
                # The trainer lets the engine serve again only if every worker says this.
                if writes == self._receiver.writes and not self._receiver.is_torn:
                    with suppress(RuntimeError):
                        room.set(f"untouched/{self._rank(invitation)}", "1")
                raise
            if self.model_config.enable_sleep_mode:
                feed.release()

    def finish_weight_update(self) -> None:
        self._receiver.is_open = False

    def shutdown(self) -> None:
        self._joined = None
        self._cleanup.close()
