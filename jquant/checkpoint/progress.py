"""Progress bars on stderr, for work that turns out to be long."""

import sys

import tqdm
from huggingface_hub import constants

DELAY_SECONDS = 2.0


def bar(description: str, total: int, unit: str = "B") -> tqdm.tqdm:
    """A bar that counts bytes, or another `unit`. ``HF_HUB_DISABLE_PROGRESS_BARS=1`` hides it."""
    on_terminal = sys.stderr and sys.stderr.isatty()
    return tqdm.tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=DELAY_SECONDS,
        mininterval=0.1 if on_terminal else DELAY_SECONDS,  # A log file keeps every update.
        disable=bool(constants.HF_HUB_DISABLE_PROGRESS_BARS),
    )
