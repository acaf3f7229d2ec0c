"""Progress bars on stderr, for work that turns out to be long."""

import tqdm

DELAY_SECONDS = 2.0


def bar(description: str, total_bytes: int) -> tqdm.tqdm:
    """A bar that counts bytes. ``HF_HUB_DISABLE_PROGRESS_BARS=1`` hides it."""
    from huggingface_hub import constants

    return tqdm.tqdm(
        desc=description,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        delay=DELAY_SECONDS,
        disable=bool(constants.HF_HUB_DISABLE_PROGRESS_BARS),
    )
