"""Settings for `extract_hidden_states`, and the files that it saves."""

from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    load_hidden_states,
)

from tests.support import inside

METHOD = "extract_hidden_states"
CONNECTOR = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
LAYERS = [0, 1, 2]  # The embedding, and the output of each of a tiny model's layers.


def spec(layers=LAYERS, **others):
    config = {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}}
    return {"method": METHOD, "num_speculative_tokens": 1, "draft_model_config": config} | others


def connector(folder):
    return CONNECTOR | {"kv_connector_extra_config": {"shared_storage_path": str(folder)}}


def _finish_saving(llm):
    """The connector saves in the step after a request's last, which `LLM` does not wait for."""
    while inside.scheduler(llm).has_requests():
        llm.llm_engine.step()
    inside.drain(llm)


def files_of(engine, run):
    """Returns each request's `token_ids` and `hidden_states`."""
    engine.run(_finish_saving)
    return [
        load_hidden_states(each.kv_transfer_params["hidden_states_path"]) for each in run.outputs
    ]
