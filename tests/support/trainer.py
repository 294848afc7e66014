"""Changes a checkpoint as training would, and hands it to an engine as verl does."""

import shutil
from pathlib import Path
from types import MethodType

import torch
from safetensors.torch import load_file, save_file

from tests.support import published


def trained_further(source, folder, seed=0, leave_out=None):
    """Every float tensor moves. Two that were equal stay so, as a shared embedding would."""
    shutil.copytree(source, folder)
    for file in Path(folder).glob("*.safetensors"):
        weights = {n: w for n, w in load_file(file).items() if not (leave_out and leave_out in n)}
        for name, weight in weights.items():
            if weight.is_floating_point() and weight.numel() > 1:
                chance = torch.Generator().manual_seed(seed + weight.numel())
                noise = torch.randn(weight.shape, generator=chance)
                weights[name] = (weight + 0.3 * weight.float().std() * noise).to(weight.dtype)
        save_file(weights, file)
    return str(folder)


def _update_in_buckets(worker, folder, size, only):
    """Loads so many tensors a call, from buffers that are overwritten afterwards."""
    model = worker.model_runner.model
    files = published.read_all(folder).values()
    weights = [(name, each) for file in files for name, each in file.items() if only in name]
    for first in range(0, len(weights), size):
        bucket = [(name, weight.clone()) for name, weight in weights[first : first + size]]
        model.load_weights(bucket)
        for _, buffer in bucket:
            buffer.zero_()


def send_in_buckets(llm, folder, size=5, only=""):
    llm.collective_rpc(_update_in_buckets, args=(folder, size, only))


def _process_again(worker):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    with set_current_vllm_config(worker.vllm_config):
        process_weights_after_loading(worker.model_runner.model, worker.model_config, worker.device)


def hybrid_step(llm, folder):
    """The calls of verl's hybrid mode between two rollouts. They all bypass the engine's own."""
    llm.collective_rpc("sleep", kwargs={"level": 2})
    llm.collective_rpc("wake_up", kwargs={"tags": ["weights"]})
    send_in_buckets(llm, folder)
    llm.collective_rpc(_process_again)  # verl does not, but other trainers do.
    llm.collective_rpc("wake_up", kwargs={"tags": ["kv_cache"]})


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def limit_vocabulary(worker, size):
    """verl wraps the model's method so, to keep a tokenizer's unused ids from being sampled."""
    model = worker.model_runner.model
    original = model.compute_logits

    def compute_logits(self, *args, **kwargs):
        logits = original(*args, **kwargs)
        logits[..., size:] = -torch.inf
        return logits

    model.compute_logits = MethodType(compute_logits, model)
