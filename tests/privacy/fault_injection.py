"""Patches that inject a fault into a service's process. Each service imports this module, so it imports little."""

from threading import Event
from unittest.mock import patch

import numpy as np

from fedloom.aggregation.secure.grouping import TensorGrouping
from fedloom.aggregation.secure.secret_sharing import SharedUpdate
from fedloom.aggregation.secure.share_holder import ShareHolder
from fedloom.tensors.weights import MalformedError
from fedloom_aggregator import job_handler
from scripts.drills.byzantine import wrap_attribute
from tests.privacy.protocol import make_corruption


def refuse_shares_of_client_2():
    """Make an aggregator claim that it cannot decrypt client 2's shares."""

    def decrypt_shares(original, file, *arguments):
        if file.label.endswith(b"2}"):
            raise MalformedError("we cannot read it")
        return original(file, *arguments)

    wrap_attribute(SharedUpdate, "decrypt_shares", decrypt_shares)


def submit_overflowing_values():
    """Make a node add −2^63 to every value that it shares."""
    wrap_attribute(
        TensorGrouping,
        "flatten_update",
        lambda original, *arguments: original(*arguments).astype(np.int64) + np.int64(-(2**63)),
    )


def falsify_sum():
    """Make an aggregator reveal a wrong share of the sum."""
    wrap_attribute(
        ShareHolder,
        "compute_weighted_sum",
        lambda original, *arguments: make_corruption(0, 1 << 30)(original(*arguments)),
    )


def shorten_stall_warning_delay():
    """Make an aggregator log a blocked step after 0.2 seconds."""
    patch.object(job_handler, "_STALL_SECONDS", 0.2).start()


def hang_before_grams():
    """Make an aggregator block instead of revealing its share of the Gram matrices."""
    wrap_attribute(ShareHolder, "compute_grams", lambda *_: Event().wait())
