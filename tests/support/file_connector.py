"""A KV connector that needs no network: a prefill node leaves each prompt's blocks in a file.

As under Mooncake, a decode node's request waits for some steps while its blocks arrive, and then
has only its last token left to compute. It serves models with one group of KV layers.
"""

from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

FOR_PREFILL, FOR_DECODE = {"do_remote_decode": True}, {"do_remote_prefill": True}
_STEPS_TO_ARRIVE = 2


def node(role, folder):
    """Returns the `kv_transfer_config` of a "kv_producer" or a "kv_consumer"."""
    return {
        "kv_connector": "FileConnector",
        "kv_connector_module_path": __name__,
        "kv_role": role,
        "kv_connector_extra_config": {"folder": str(folder)},
    }


@dataclass
class Transfers(KVConnectorMetadata):
    saves: list = field(default_factory=list)  # (file, blocks)
    loads: dict = field(default_factory=dict)  # request -> (file, blocks)


class FileConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._folder = Path(vllm_config.kv_transfer_config.kv_connector_extra_config["folder"])
        self._next = Transfers()
        self._arriving = {}  # request -> (steps to go, file, blocks)

    def _transfer(self, request, blocks):
        name = sha256(str(list(request.all_token_ids)).encode()).hexdigest()
        used = -(-request.num_tokens // self._vllm_config.cache_config.block_size)
        return self._folder / name, blocks.get_block_ids()[0][:used]

    # In the scheduler.

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if request.kv_transfer_params == FOR_DECODE:
            return request.num_tokens - num_computed_tokens, True
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self._next.loads[request.request_id] = self._transfer(request, blocks)
        elif request.kv_transfer_params == FOR_PREFILL:
            self._next.saves.append(self._transfer(request, blocks))

    def build_connector_meta(self, scheduler_output):
        transfers, self._next = self._next, Transfers()
        return transfers

    # In the worker.

    def register_kv_caches(self, kv_caches):
        layers = (kv_caches[name] for name in sorted(kv_caches))
        self._caches = [cache for layer in layers for cache in layer]

    def start_load_kv(self, forward_context, **kwargs):
        for request, transfer in self._get_connector_metadata().loads.items():
            self._arriving[request] = (_STEPS_TO_ARRIVE, *transfer)

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        """A prompt must fit in one step. By now the drafter has filled its layer too."""
        for file, blocks in self._get_connector_metadata().saves:
            torch.save([torch.from_numpy(c[blocks].numpy()) for c in self._caches], file)

    def get_finished(self, finished_req_ids):
        arrived = set()
        for request, (steps, file, blocks) in list(self._arriving.items()):
            self._arriving[request] = (steps - 1, file, blocks)
            if not steps:
                for cache, saved in zip(self._caches, torch.load(file), strict=True):
                    cache[blocks] = saved
                arrived.add(request)
                del self._arriving[request]
        return None, arrived
