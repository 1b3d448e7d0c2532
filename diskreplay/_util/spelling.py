"""Normalizes the names that users choose, so that different spellings compare equal."""

import re


def snake_case(name: str) -> str:
    """Return the name's words in lower case, joined by "_", without a suffix such as "_buf".

    For example, "nextObs", "next.obs" and "next_obs_buf" all become "next_obs". An apostrophe is
    kept, because `s'` is a name for the next state.
    """
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w']+", "_", name).lower()
    return re.sub(r"_(buf|buffer|batch)$", "", name)
