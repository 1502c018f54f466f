"""Where the library's state lives in a checkpoint, and its format version."""

import copy
from typing import Any

KEY = "lightning_vp"
FORMAT = 3


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no marks of the schedules' covariances."""
    state = copy.deepcopy(state)
    for trajectory in state["trajectories"].values():
        for entry in trajectory["noises"]["noises"].values() if trajectory["noises"] else ():
            entry["marks"] = None
    return state | {"format": 2}


def read(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the library's state from a Lightning checkpoint, in the current format, or None if it holds none."""
    state = checkpoint.get(KEY)
    if state is not None and state["format"] > FORMAT:
        raise ValueError(
            f"This checkpoint holds lightning_vp state in format {state['format']}, and this release reads up to "
            f"format {FORMAT}. Upgrade lightning_vp, or resume without its callbacks."
        )
    if state is not None and state["format"] == 1:
        state = _from_format_1(state)
    # Format 2 lacks the parts that format 3 added, and each reader starts afresh without its own.
    return state and state | {"format": FORMAT}
