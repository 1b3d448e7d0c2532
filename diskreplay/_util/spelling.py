"""The words of a name that a user chose, however it is spelled."""

import re


def snake_case(name: str) -> str:
    """Turns "nextObs", "next.obs" and "next_obs_buf" into "next_obs"."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w']+", "_", name).lower()
    return re.sub(r"_(buf|buffer|batch)$", "", name)
