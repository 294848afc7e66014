"""A worker extension that kills its prefill engine in the middle of a real transfer."""

import os
import signal


class DiesWhileSending:
    def die_while_sending(self):
        """The next transfer writes the first half of its ranges to the peer, and no more."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        worker = get_kv_transfer_group().connector_worker
        send = worker._send_blocks

        def send_half(peer, *columns):
            assert send(peer, *(each[: len(each) // 2] for each in columns)) is None
            print("Half of the ranges are sent.", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

        worker._send_blocks = send_half
