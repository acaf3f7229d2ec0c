"""Progress bars on stderr, for work that turns out to be long."""

import sys

import tqdm

DELAY_SECONDS = 2.0


def bar(description: str, total: int, unit: str = "B") -> tqdm.tqdm:
    """A bar that counts `unit`. ``HF_HUB_DISABLE_PROGRESS_BARS=1`` hides it."""
    from huggingface_hub import constants

    return tqdm.tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=DELAY_SECONDS,
        mininterval=0.1 if sys.stderr and sys.stderr.isatty() else DELAY_SECONDS,  # Spare logs.
        disable=bool(constants.HF_HUB_DISABLE_PROGRESS_BARS),
    )
