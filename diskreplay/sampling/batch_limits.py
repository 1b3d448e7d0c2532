"""The limits on what a view reads and on a batch, which turn absurd sizes into quick errors."""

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

# The arrays of timesteps and addresses that go with each step while it is read.
_WORKING_BYTES = 40
# Up to here, the limit on memory is not looked up, which would take longer than a small draw.
_SMALL_BATCH_BYTES = 256 << 20


def batch_size(name: str, value: object, least: int = 1) -> int:
    """A number of draws."""
    return validation.whole(name, value, least, MOST_BATCH_STEPS)


def refuse_large_batch(draws: int, steps: float, size: float) -> None:
    """Raise unless a batch can hold `draws` draws that read `steps` steps and `size` bytes each."""
    if (total := draws * (size + steps * _WORKING_BYTES)) <= _SMALL_BATCH_BYTES:
        return
    if draws * steps > MOST_BATCH_STEPS:
        problem = f"{draws * steps:,.0f} steps, and the most is {MOST_BATCH_STEPS:,}"
    elif total > (memory := memory_limit()):
        problem = f"{size_text(total)}, and this process may use {size_text(memory)}"
    else:
        return
    raise UsageError(
        f"A batch of {draws:,} with {steps:,.0f} step(s) each would take {problem}. Take fewer at "
        "once, or read fewer steps or columns for each."
    )


def refuse_many_epochs(draws: int, drawable: int) -> None:
    """Raise if a shuffled batch would begin so many epochs that shuffling them takes minutes."""
    if (epochs := draws // drawable) > MOST_EPOCHS_PER_BATCH:
        raise UsageError(
            f"A shuffled batch of {draws:,} would run through {epochs:,} epochs of {drawable:,} "
            f"steps, and the most is {MOST_EPOCHS_PER_BATCH:,}. Take fewer, or use Uniform()."
        )
