"""The view for sequence models: consecutive steps of one episode, padded, or of several."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.read.column_selection import ColumnSelection
from diskreplay.read.drawable import EpisodeFilter
from diskreplay.read.episode_links import EpisodeLinks
from diskreplay.read.live_steps import BLANK, LiveSteps
from diskreplay.sampling.batch_limits import LONGEST_WINDOW
from diskreplay.sampling.returns import ReturnsToGo
from diskreplay.segment.paths import leaves, part_at
from diskreplay.segment.schema import NEXT_OBS, OBS, Schema


@dataclass(frozen=True)
class Windows:
    """Columns of shape `(n, burn_in + length, ...)`, with `mask` and `timesteps`.

    `mask` is true on live steps. `next_obs` comes when the sampler's `columns` names it; a last
    step whose next observation is unknown then counts as padding, unless it is terminal.

    Args:
        length: The steps in a window.
        pad: "left": the window ends at the drawn step. "right": it starts there. None: it starts
            there, and only whole windows are drawn (burn-in and offsets may still be padded).
        fill: What padding holds, in `timesteps` too: "zero", or the nearest live step ("edge").
        burn_in: More steps before the window.
        stride: Only timesteps that are multiples of this are drawn.
        offsets: `{"obs": [-1, 0]}` reads a column at just those steps around the drawn one. A
            part of it, such as "obs/wrist", may have offsets of its own. Those of `obs` reach the
            observation after an episode's last step, if it is stored.
        returns_to_go: Add each step's return, its own reward included, and draw only from
            finished episodes.
        gamma: The discount of `returns_to_go`.
        across_episodes: Only whole windows, whatever `pad` is. They start at the drawn step, and go
            on into the episode that followed on the same stream; `is_first` marks each episode's
            first step. Episodes that were added whole follow one another as they are stored.
    """

    length: int
    _: KW_ONLY
    pad: Literal["left", "right"] | None = "left"
    fill: Literal["zero", "edge"] = "zero"
    burn_in: int = 0
    stride: int = 1
    offsets: Mapping[str, Sequence[int]] | None = field(default=None, hash=False)
    returns_to_go: bool = False
    gamma: float = 1.0
    across_episodes: bool = False

    def __post_init__(self) -> None:
        vars(self).update(
            length=validation.whole("length", self.length, 1, LONGEST_WINDOW),
            pad=validation.choice("pad", self.pad, ("left", "right", None)),
            fill=validation.choice("fill", self.fill, ("zero", "edge")),
            burn_in=validation.whole("burn_in", self.burn_in, 0, LONGEST_WINDOW),
            stride=validation.whole("stride", self.stride, 1),
            offsets=_checked_offsets(self.offsets),
            returns_to_go=validation.flag("returns_to_go", self.returns_to_go),
            gamma=validation.real("gamma", self.gamma, 1),
            across_episodes=validation.flag("across_episodes", self.across_episodes),
        )
        if self.across_episodes:
            vars(self).update(pad=None)
            if given := [n for n in ("burn_in", "offsets", "returns_to_go") if getattr(self, n)]:
                raise UsageError(
                    f"{given[0]} goes by one episode, so it cannot be used with across_episodes. "
                    "For more context, use a greater length."
                )


class _Group(NamedTuple):
    """Columns that are read at the same offsets from the drawn step."""

    offsets: Array
    paths: list[str]
    next_paths: list[str]
    # True for parts of `obs` whose own offsets look ahead. Those go one further than steps do.
    reaches_final_obs: bool


class WindowPlan:
    """Reads windows. `names` are those that `ColumnSelection.named` takes."""

    spans_episodes = False
    extras = ("step_ids", "masks")

    def __init__(
        self, view: Windows, schema: Schema, names: Sequence[str], extras: Collection[str]
    ) -> None:
        self._columns = ColumnSelection.named(schema, names)
        _check_columns(view, schema, self._columns)
        self.stride = view.stride
        self._view = view
        self._needs_next_obs = bool(self._columns.next_paths)
        self._returns = ReturnsToGo(schema, view.gamma) if view.returns_to_go else None
        self._groups = _groups(view, schema, self._columns)
        self._has_step_ids = "step_ids" in extras
        if "masks" in extras and not view.offsets:
            raise UsageError("'masks' are for the names in offsets. A window's own is `mask`.")
        masked = (view.offsets or {}) if "masks" in extras else {}
        self._masked = {
            name: (np.array(offsets, np.int64), keys[0] == OBS)
            for (name, offsets), keys in zip(masked.items(), schema.keys_of(masked), strict=True)
        }
        self.steps_per_draw = sum(len(group.offsets) for group in self._groups)
        self.bytes_per_draw = sum(
            len(offsets) * schema.row_bytes([*paths, *next_paths])
            for offsets, paths, next_paths, _ in self._groups
        )

    @staticmethod
    def own_keys(view: Windows) -> list[str]:
        """The keys that it adds to the stored columns, apart from `next_obs`."""
        more = ["returns_to_go"] * view.returns_to_go + ["is_first"] * view.across_episodes
        return ["mask", "timesteps", *more]

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """See `DrawBounds`."""
        first, stop = steps.bounds(episode_rows, with_next_obs=self._needs_next_obs)
        if self._view.pad is None:
            stop -= self._view.length - 1
        if self._returns is not None:
            stop *= steps.are_finished(episode_rows)
        return first, stop

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """See `ViewPlan`. Padding is located at the nearest live step, and then blanked if need be."""
        episode_rows = steps.episodes_of(slice_rows)
        first, stop = steps.bounds(episode_rows, with_next_obs=self._needs_next_obs)
        wanted, next_wanted = dict[str, Array](), dict[str, Array]()
        for group in self._groups:
            if group.reaches_final_obs:
                observations = self._observations_at(steps, slice_rows, timesteps, group.offsets)
                wanted |= dict.fromkeys(group.paths, observations)
                continue
            rows, nearest, mask = steps.around(slice_rows, timesteps, group.offsets, first, stop)
            is_padded = self._view.fill == "zero" and np.count_nonzero(mask) < mask.size
            addresses = steps.addresses(rows, nearest)
            own = np.where(mask, addresses, BLANK) if is_padded else addresses
            wanted |= dict.fromkeys(group.paths, own)
            if group.next_paths:
                following = steps.next_obs_addresses(rows, nearest, addresses)[0]
                following = np.where(mask, following, BLANK) if is_padded else following
                next_wanted |= dict.fromkeys(group.next_paths, following)
        batch = self._columns.read_each(steps, wanted, next_wanted)
        # From here on, `nearest` and `mask` are those of the window, which is the last group.
        if self._returns is not None:
            batch["returns_to_go"] = self._returns.at(steps, episode_rows, nearest)
            if is_padded:
                batch["returns_to_go"][~mask] = 0
        batch["mask"], batch["timesteps"] = mask, nearest * mask if is_padded else nearest
        if self._has_step_ids:
            batch["step_ids"] = np.where(mask, steps.step_ids(rows, nearest), -1)
        if self._masked:
            obs_stop = steps.bounds(episode_rows)[1] + steps.has_final_obs(episode_rows)
            batch["masks"] = {}
            for name, (offsets, is_obs) in self._masked.items():
                times, end = timesteps[:, None] + offsets, obs_stop if is_obs else stop
                batch["masks"][name] = (first[:, None] <= times) & (times < end[:, None])
        return batch

    def _observations_at(
        self, steps: LiveSteps, slice_rows: Array, timesteps: Array, offsets: Array
    ) -> Array:
        """The addresses of the observations around these steps, final ones included."""
        first, stop = steps.bounds(steps.episodes_of(slice_rows))
        rows, nearest, is_known = steps.around(slice_rows, timesteps, offsets, first, stop)
        addresses = steps.addresses(rows, nearest)
        if np.count_nonzero(is_known) == is_known.size:
            return addresses
        past_end = timesteps[:, None] + offsets - stop[:, None]
        # Past the end, the nearest step is the last one, whose outcome is the final observation.
        final = steps.next_obs_addresses(rows, nearest, addresses)[0]
        has_final = (past_end >= 0) & (final != BLANK)
        addresses = np.where(has_final, final, addresses)
        if self._view.fill == "edge":
            return addresses
        return np.where(is_known | (has_final & (past_end == 0)), addresses, BLANK)


class AcrossEpisodesPlan(WindowPlan):
    """Reads windows that go on across episodes."""

    spans_episodes = True
    # No window reaches into another episode than these.
    among: EpisodeFilter | None = None
    _chains: tuple[object, EpisodeLinks] | None = None

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """See `DrawBounds`."""
        chains, first = self._chains_of(steps), steps.bounds(episode_rows)[0]
        stop = chains.stop.take(episode_rows) + chains.ahead.take(episode_rows)
        return first, np.maximum(stop - (self._view.length - 1), first)

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """See `ViewPlan`."""
        chains, columns = self._chains_of(steps), self._columns
        rows, reached, is_first = chains.windows(slice_rows, timesteps, self._view.length)
        is_first[:, 0] = timesteps == 0
        addresses = steps.addresses(rows, reached)
        following = (
            steps.next_obs_addresses(rows, reached, addresses)[0]
            if columns.next_paths
            else addresses
        )
        batch = columns.read_each(
            steps,
            dict.fromkeys(columns.paths, addresses),
            dict.fromkeys(columns.next_paths, following),
        )
        batch |= {"mask": np.ones_like(is_first), "timesteps": reached, "is_first": is_first}
        return batch | ({"step_ids": steps.step_ids(rows, reached)} if self._has_step_ids else {})

    def _chains_of(self, steps: LiveSteps) -> EpisodeLinks:
        now = steps, steps.revision, steps.labels.files
        if self._chains is None or self._chains[0] != now:
            rows = np.arange(steps.episode_count)
            stop = steps.bounds(rows, with_next_obs=self._needs_next_obs)[1]
            allowed = np.ones(len(rows), bool) if self.among is None else self.among(steps, rows)
            self._chains = now, steps.episode_links(stop, allowed, self._view.length - 1)
        return self._chains[1]


def _check_columns(view: Windows, schema: Schema, columns: ColumnSelection) -> None:
    shifted = [keys[0] for keys in schema.keys_of(view.offsets or ())]
    if NEXT_OBS in shifted and NEXT_OBS not in columns.trees:
        raise UsageError("offsets names 'next_obs', which comes only if columns names it too.")


def _groups(view: Windows, schema: Schema, columns: ColumnSelection) -> list[_Group]:
    """One for each distinct list of offsets. The window's own comes last, even without columns."""
    start = (1 - view.length if view.pad == "left" else 0) - view.burn_in
    window = np.arange(start, start + view.burn_in + view.length).tobytes(), False
    given = zip(schema.keys_of(view.offsets or ()), (view.offsets or {}).values(), strict=True)
    # By column: its offsets as bytes, and whether they reach the final observation.
    reach_of: dict[tuple[bool, str], tuple[bytes, bool]] = {}
    for keys, offsets in sorted(given, key=lambda each: len(each[0])):  # So a part's own win.
        parts = [(keys[0] == NEXT_OBS, path) for path in leaves(part_at(schema.readable, keys))]
        reach = np.array(offsets, np.int64).tobytes(), keys[0] == OBS and max(offsets) > 0
        reach_of |= dict.fromkeys(parts, reach)
    members: dict[tuple[bytes, bool], tuple[list[str], list[str]]] = {}
    for is_next, paths in ((False, columns.paths), (True, columns.next_paths)):
        for path in paths:
            reach = reach_of.get((is_next, path), window)
            members.setdefault(reach, ([], []))[is_next].append(path)
    members[window] = members.pop(window, ([], []))
    return [
        _Group(np.frombuffer(steps, np.int64), *paths, reaches_final_obs)
        for (steps, reaches_final_obs), paths in members.items()
    ]


def _checked_offsets(offsets: object) -> dict[str, tuple[int, ...]] | None:
    if offsets is None:
        return None
    if not isinstance(offsets, Mapping) or not all(isinstance(name, str) for name in offsets):
        raise WrongTypeError(
            f'offsets must be a dict such as {{"obs": [-1, 0]}}, got {offsets!r:.80}.'
        )
    checked = {}
    for name in sorted(offsets):
        label, steps = f"offsets[{name!r}]", offsets[name]
        is_list = isinstance(steps, Sequence) or np.ndim(steps) == 1
        if isinstance(steps, range):  # The `len` of a vast one overflows.
            steps = steps[: LONGEST_WINDOW + 1]
        if is_list and len(steps) > LONGEST_WINDOW:
            raise UsageError(f"{label} can have at most {LONGEST_WINDOW:,} steps, got more.")
        if not is_list or not len(steps):
            raise UsageError(f"{label} must be a list of at least one step, got {steps!r:.80}.")
        checked[name] = tuple(validation.whole(label, step, -(2**60)) for step in steps)
    return checked
