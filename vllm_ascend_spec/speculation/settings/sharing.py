"""Decides whose earlier replies may draft for a request.

Accepted draft tokens show in a stream's chunks, in its counts and in its timing. So if one user's
reply supplies draft tokens to another user, that user can read it, one guess at a time.
"""

from vllm.config import VllmConfig

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import SHARE_REPLIES, Method
from vllm_ascend_spec.speculation.config import spec_config


def resolve(config: VllmConfig, salts_hold: bool) -> None:
    """Checks `share_replies`, and turns off the history of replies if it could leak unasked.

    `salts_hold` tells whether requests are kept apart by `cache_salt`. It is false where we cannot
    extend the scheduler or the worker.
    """
    spec = config.speculative_config
    ours = spec_config(config)
    if spec.method != Method.SUFFIX and not ours.with_lookup:
        if ours.share_replies:
            raise ValueError(
                f"{SHARE_REPLIES} would have no effect with method {spec.method!r}. Remove it."
            )
    elif ours.share_replies:
        whose = "with no cache_salt" if salts_hold else "whatever their cache_salt"
        logger.warning(
            "%s is on: requests draft from each other's replies, %s. A user can then find out "
            "what another was told. Remove the key unless all users trust each other.",
            SHARE_REPLIES,
            whose,
        )
    elif not salts_hold:
        spec.suffix_decoding_max_cached_requests = 0
        logger.warning(
            "Suffix decoding keeps no earlier replies, because here it cannot keep users apart "
            'by cache_salt. If all users trust each other, add "%s": true.',
            SHARE_REPLIES,
        )
