"""Says why a rank waits, when the others have not come to save or load with it."""

import logging
import threading

from robustops.checkpoint.file import CheckpointError
from robustops.support import ranks

PATIENCE_SECONDS = 30.0


def meet_all_ranks(function: str) -> None:
    """Wait for as long as the process group does, since a rank that is late may yet come."""
    if ranks.world_size() == 1:
        return
    rule = f"Every rank must call {function}, so take it out of any `if rank == 0`"
    waiting = f"rank {ranks.rank()} is still waiting for the others. {rule}"
    timer = threading.Timer(PATIENCE_SECONDS, logging.getLogger("robustops").warning, [waiting])
    timer.start()
    try:
        ranks.from_all_ranks(None)
    except RuntimeError as error:
        raise CheckpointError(f"rank {ranks.rank()} did not meet the others. {rule}") from error
    finally:
        timer.cancel()
