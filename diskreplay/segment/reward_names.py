"""Columns that seem to hold the reward, but are not called `rewards` and so are plain data."""

import re

from diskreplay.errors import SchemaError
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import Schema

# These match names in `snake_case`.
REWARD = re.compile(
    r"((next|env|step|task|raw|shaped|clipped|scaled|dense|sparse|extrinsic|intrinsic|ext|int)_?)?"
    r"(r|rs|rews?|rwds?|rewards?)(_(t|tp1|n))?"
)
# In a table without `rewards`, any name with that word, unless it says that it is another step's.
MENTIONS_REWARD = re.compile(r"(?!.*(prev|last|to_go))(.*_)?rew(ard)?s?(_.*)?")
_SUGGESTS_REWARD = re.compile(r"(.*_)?(rew(ard)?|score|payoff|return)s?\d*(_.*)?")


def snake_case(name: str) -> str:
    """Turns "nextObs", "next.obs" and "next_obs_buf" into "next_obs"."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w']+", "_", name).lower()
    return re.sub(r"_(buf|buffer|batch)$", "", name)


def misnamed_reward(schema: Schema) -> str | None:
    """In a table without `rewards`, the path of a column from which its returns are not 0."""
    for column in schema.columns.values() if schema.rewards is None else ():
        for words in (snake_case(str(key)) for key in column.keys):
            if REWARD.fullmatch(words) or _SUGGESTS_REWARD.fullmatch(words):
                return shown_path(column.keys)
    return None


def require_returns(schema: Schema) -> None:
    """Raise unless the table has rewards, before episodes are chosen or sorted by their returns."""
    if schema.rewards is None:
        path = misnamed_reward(schema)
        part = "".join(f"[{key!r}]" for key in schema.keys_of([path])[0]) if path else "[NAME]"
        raise SchemaError(
            "The table has no column 'rewards', so the returns of its episodes are unknown. Call "
            f"store.add_column('rewards', lambda episode: episode{part})."
        )
