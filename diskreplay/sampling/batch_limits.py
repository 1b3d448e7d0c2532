"""Limits on views and batches, which turn absurd sizes into quick errors."""

from diskreplay._util import validation
from diskreplay._util.memory import memory_limit
from diskreplay._util.validation import size_text
from diskreplay.errors import UsageError

LONGEST_WINDOW = 2_000_000
MOST_FRAMES = 100_000
MOST_GOALS = 1_000
MOST_RANKS = 1_000_000
MOST_BATCH_STEPS = 100_000_000
MOST_PREFETCHED = 10_000
MOST_EPOCHS_PER_BATCH = 100_000

# The bytes that a read needs for each step besides its values, for timesteps and addresses.
_WORKING_BYTES_PER_STEP = 40
# Batches up to this size always pass: looking up the memory limit takes longer than a small draw.
_SMALL_BATCH_BYTES = 256 << 20


def batch_size(name: str, value: object, least: int = 1) -> int:
    """Check that the user's argument `name` is a valid number of draws, and return it."""
    return validation.whole(name, value, least, MOST_BATCH_STEPS)


def refuse_large_batch(draws: int, steps_per_draw: float, bytes_per_draw: float) -> None:
    """Raise if a batch of `draws` would read too many steps, or would not fit in memory."""
    total_bytes = draws * (bytes_per_draw + steps_per_draw * _WORKING_BYTES_PER_STEP)
    if total_bytes <= _SMALL_BATCH_BYTES:
        return
    if draws * steps_per_draw > MOST_BATCH_STEPS:
        problem = f"{draws * steps_per_draw:,.0f} steps, and the most is {MOST_BATCH_STEPS:,}"
    elif total_bytes > (memory := memory_limit()):
        problem = f"{size_text(total_bytes)}, and this process may use {size_text(memory)}"
    else:
        return
    raise UsageError(
        f"A batch of {draws:,} with {steps_per_draw:,.0f} step(s) each would take {problem}. Take "
        "fewer at once, or read fewer steps or columns for each."
    )


def refuse_many_epochs(draws: int, epoch_size: int) -> None:
    """Raise if a shuffled batch would begin so many epochs that shuffling them takes minutes."""
    epochs = draws // epoch_size
    if epochs > MOST_EPOCHS_PER_BATCH:
        raise UsageError(
            f"A shuffled batch of {draws:,} would run through {epochs:,} epochs of {epoch_size:,} "
            f"steps, and the most is {MOST_EPOCHS_PER_BATCH:,}. Take fewer, or use Uniform()."
        )
