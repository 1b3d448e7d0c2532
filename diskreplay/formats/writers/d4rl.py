"""Writes the flat HDF5 of D4RL."""

import json
from pathlib import Path

import numpy as np

from diskreplay._util import extras
from diskreplay.formats import hdf5
from diskreplay.formats.columns import FLAT_NAMES, OWN_ATTRIBUTE, require
from diskreplay.formats.flattening import unflattened
from diskreplay.formats.writers.pieces import Export, chunk_shape, refuse_names, renamed, shrinks

# Each block that adds to a chunk deflates all of it again.
_MOST_CHUNK_ROWS = 1 << 14


def write(export: Export, target: Path) -> None:
    """An episode that no flag ends gets a timeout, by which D4RL's readers cut."""
    stops = export.listed["length"].cumsum()
    with extras.require("h5py", "hdf5").File(target, "w") as root:
        for start, block in export.blocks():
            leaves = export.with_rewards_and_flags(block)
            require(unflattened(leaves), "The table", "obs", "actions")
            refuse_names(leaves, "episode_metas", "episode_terminals", "num_episodes")
            is_last = np.zeros(length := len(leaves["rewards"]), bool)
            first, last = stops.searchsorted([start, start + length], "right")
            is_last[stops[first:last] - start - 1] = True
            if (is_last & ~(leaves["terminateds"] | leaves["truncateds"])).any():
                export.note("Episodes that no flag ends were given a timeout.")
            # D4RL's loader skips a step that has a timeout, and d3rlpy refuses one with both flags.
            if (leaves["terminateds"] & leaves["truncateds"]).any():
                export.note("A step that is terminal and truncated was given no timeout.")
            leaves["truncateds"] = is_last & ~leaves["terminateds"]
            for path, leaf in renamed(leaves, FLAT_NAMES).items():
                layout = {}
                if not start and shrinks(leaf):
                    chunks = chunk_shape(leaf, min(stops[-1], _MOST_CHUNK_ROWS))
                    layout = {"chunks": chunks, "compression": "gzip"}
                hdf5.write_rows(root, path, leaf, start, stops[-1], **layout)
        root["episode_metas"] = json.dumps(export.listed["meta"].tolist())
        root.attrs[OWN_ATTRIBUTE] = json.dumps(export.own)
