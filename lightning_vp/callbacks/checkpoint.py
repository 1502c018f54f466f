"""Where the library's state lives in a checkpoint, and its format version."""

from typing import Any

KEY = "lightning_vp"
FORMAT = 1


def read(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the library's state from a Lightning checkpoint, or None if it holds none."""
    state = checkpoint.get(KEY)
    if state is not None and state["format"] > FORMAT:
        raise ValueError(
            f"This checkpoint holds lightning_vp state in format {state['format']}, and this release reads up to "
            f"format {FORMAT}. Upgrade lightning_vp, or resume without its callbacks."
        )
    return state
