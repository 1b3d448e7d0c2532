"""Checks for a table that has no column `rewards`, and may hold its rewards under another name."""

from diskreplay.errors import SchemaError
from diskreplay.segment.lookalike_names import is_reward, mentions_outcome, mentions_reward
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import OBS, Schema


def misnamed_reward(schema: Schema) -> str | None:
    """Return the path, as users see it, of a column that seems to stand in for `rewards`.

    Returns None if the table has `rewards`, or has no such column. A table without `rewards` has
    returns of 0, which would mislead if its rewards are in another column.
    """
    if schema.rewards is not None:
        return None
    for column in schema.columns.values():
        # Within an observation or an action, "r" is a radius and "score" is what the agent sees.
        may_be_outcome = column.keys[0] not in (OBS, "actions")
        for name in map(str, column.keys):
            if mentions_reward(name) or (
                may_be_outcome and (is_reward(name) or mentions_outcome(name))
            ):
                return shown_path(column.keys)
    return None


def require_returns(schema: Schema) -> None:
    """Raise unless the table has rewards. Call this before choosing episodes by their returns."""
    if schema.rewards is None:
        path = misnamed_reward(schema)
        indexing = "".join(f"[{key!r}]" for key in schema.keys_of([path])[0]) if path else "[NAME]"
        raise SchemaError(
            "The table has no column 'rewards', so the returns of its episodes are unknown. Call "
            f"store.add_column('rewards', lambda episode: episode{indexing})."
        )
