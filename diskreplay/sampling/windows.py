"""The view for sequence models: consecutive steps of one episode, padded, or of several."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, WrongTypeError
from diskreplay.kernels.views import TO_FINAL_OBS, TO_LAST_STEP, TO_LAST_TRANSITION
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
        complete: With `pad="right"`, draw a window only once all of its steps have been added,
            those at `offsets` too, or its episode has finished. So no padding is filled in later.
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
    complete: bool = False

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
            complete=validation.flag("complete", self.complete),
        )
        if self.across_episodes:
            vars(self).update(pad=None)
            for option in ("burn_in", "offsets", "returns_to_go"):
                if getattr(self, option):
                    raise UsageError(
                        f"{option} goes by one episode, so it cannot be used with across_episodes. "
                        "For more context, use a greater length."
                    )
        if self.complete and self.pad != "right":
            other = "across_episodes" if self.across_episodes else f"pad={self.pad!r}"
            raise UsageError(
                f"complete waits for the steps that padding on the right stands for, and a window "
                f'with {other} has no such padding. Use pad="right", or leave complete out.'
            )


class _OffsetGroup(NamedTuple):
    """Columns that are read at the same offsets from the drawn step.

    Attributes:
        offsets: The timesteps to read, relative to the drawn step.
        paths: The columns that are read at those steps.
        next_paths: The parts of `obs` that are read as `next_obs` of those steps.
        mask_names: The names in the view's `offsets` whose entry in the extra "masks" is wanted.
        reaches_final_obs: True for parts of `obs` that have a positive offset in the view's
            `offsets`. They can reach the observation after an episode's last step.
    """

    offsets: Array
    paths: list[str]
    next_paths: list[str]
    mask_names: list[str]
    reaches_final_obs: bool


class WindowPlan:
    """The `ViewPlan` that reads windows within one episode.

    A window is a list of offsets from the drawn step: [-2, -1, 0] for a length of 3 that is padded
    on the left. A column that is named in the view's `offsets` has a list of its own. An offset
    that falls outside the episode's live steps is padding. It is read at the address of the
    nearest live step for the fill "edge", and at `BLANK` for the fill "zero".

    Args:
        view: The options.
        schema: The table's schema.
        names: The columns, or parts of columns, to read.
        extras: The wanted keys among this class's `extras`.
    """

    extras = ("step_ids", "masks")

    def __init__(
        self, view: Windows, schema: Schema, names: Sequence[str], extras: Collection[str]
    ) -> None:
        self._columns = ColumnSelection.named(schema, names)
        _check_columns(view, schema, self._columns)
        self.stride = view.stride
        self._view = view
        self._needs_next_obs = bool(self._columns.next_paths)
        self._extent = TO_LAST_TRANSITION if self._needs_next_obs else TO_LAST_STEP
        self._returns = ReturnsToGo(schema, view.gamma) if view.returns_to_go else None
        self._groups = _offset_groups(view, schema, self._columns, wants_masks="masks" in extras)
        self._last_offset = max(int(group.offsets.max()) for group in self._groups)
        self._wants_step_ids = "step_ids" in extras
        if "masks" in extras and not view.offsets:
            raise UsageError("'masks' are for the names in offsets. A window's own is `mask`.")
        self.steps_per_draw = sum(len(group.offsets) for group in self._groups)
        self.bytes_per_draw = sum(
            len(group.offsets) * schema.row_bytes([*group.paths, *group.next_paths])
            for group in self._groups
        )

    @staticmethod
    def added_keys(view: Windows) -> list[str]:
        """Return the keys that this view always adds to the stored columns."""
        keys = ["mask", "timesteps"]
        if view.returns_to_go:
            keys.append("returns_to_go")
        if view.across_episodes:
            keys.append("is_first")
        return keys

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """Return each episode's first drawable timestep, and the timestep after its last."""
        first, stop = steps.bounds(episode_rows, with_next_obs=self._needs_next_obs)
        if self._view.pad is None:  # The whole window must fit in before the episode's end.
            stop -= self._view.length - 1
        elif self._view.complete:
            stop -= self._last_offset * ~steps.are_finished(episode_rows)
        if self._returns is not None:
            stop *= steps.are_finished(episode_rows)  # A stop of 0 leaves the whole episode out.
        return first, stop

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """Return the windows around these drawable steps."""
        fills_zeros = self._view.fill == "zero"
        addresses_by_path: dict[str, Array] = {}
        next_addresses_by_path: dict[str, Array] = {}
        masks: dict[str, Array] = {}
        for group in self._groups:
            extent = TO_FINAL_OBS if group.reaches_final_obs else self._extent
            # The arrays have a row for each drawn step, and a column for each offset.
            addresses, window_slices, window_timesteps, mask, is_padded = steps.windows(
                slice_rows, timesteps, group.offsets, extent, fills_zeros
            )
            needs_zeros = fills_zeros and is_padded
            for path in group.paths:
                addresses_by_path[path] = addresses
            for name in group.mask_names:
                masks[name] = mask.copy()
            if group.next_paths:
                next_addresses = steps.next_obs_addresses(
                    window_slices, window_timesteps, addresses
                )
                if needs_zeros:
                    next_addresses = np.where(mask, next_addresses, BLANK)
                next_addresses_by_path |= dict.fromkeys(group.next_paths, next_addresses)
        batch = self._columns.read_each(steps, addresses_by_path, next_addresses_by_path)

        # The last group is always the window itself, so the loop's variables now describe that.
        if self._returns is not None:
            episode_rows = steps.episodes_of(slice_rows)
            batch["returns_to_go"] = self._returns.at(steps, episode_rows, window_timesteps)
            if needs_zeros:
                batch["returns_to_go"][~mask] = 0
        batch["mask"] = mask
        batch["timesteps"] = window_timesteps * mask if needs_zeros else window_timesteps
        if self._wants_step_ids:
            batch["step_ids"] = np.where(mask, steps.step_ids(window_slices, window_timesteps), -1)
        if masks:
            batch["masks"] = {name: masks[name] for name in sorted(masks)}
        return batch


class AcrossEpisodesPlan(WindowPlan):
    """The `ViewPlan` for `across_episodes`: windows go on into the next episode, without padding.

    Attributes:
        episode_filter: Says which episodes a window may reach into; None for all. The
            `BatchReader` sets it.
    """

    episode_filter: EpisodeFilter | None = None
    _links: EpisodeLinks

    def follow(self, steps: LiveSteps, slice_rows: Array, kept_rows: int) -> Array:
        """Update which episode follows which, as `SpanningBounds` says."""
        if not kept_rows:
            self._links = steps.episode_links(self._view.length - 1)
        episode_rows = steps.episodes_of(slice_rows)
        _, stop = steps.bounds(episode_rows, with_next_obs=self._needs_next_obs)
        allowed = self.episode_filter and self.episode_filter(steps, episode_rows)
        return self._links.update(slice_rows, kept_rows, stop, allowed)

    def bounds(self, steps: LiveSteps, episode_rows: Array) -> tuple[Array, Array]:
        """Return each episode's range of timesteps from which a whole window can be read."""
        return self._links.window_starts(episode_rows)

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """Return the windows that start at these drawable steps."""
        columns = self._columns
        window_slices, window_timesteps, is_first = self._links.windows(slice_rows, timesteps)
        # The links mark only where a window enters another episode, not where it starts in one.
        is_first[:, 0] = timesteps == 0
        addresses = next_addresses = steps.addresses(window_slices, window_timesteps)
        if columns.next_paths:
            next_addresses = steps.next_obs_addresses(window_slices, window_timesteps, addresses)
        batch = columns.read_each(
            steps,
            dict.fromkeys(columns.paths, addresses),
            dict.fromkeys(columns.next_paths, next_addresses),
        )
        batch["mask"] = np.ones_like(is_first)
        batch["timesteps"] = window_timesteps
        batch["is_first"] = is_first
        if self._wants_step_ids:
            batch["step_ids"] = steps.step_ids(window_slices, window_timesteps)
        return batch


def _check_columns(view: Windows, schema: Schema, columns: ColumnSelection) -> None:
    """Raise if the view's `offsets` name an unknown column, or `next_obs` while it is not read."""
    top_names = [keys[0] for keys in schema.keys_of(view.offsets or ())]
    if NEXT_OBS in top_names and NEXT_OBS not in columns.trees:
        raise UsageError("offsets names 'next_obs', which comes only if columns names it too.")


def _offset_groups(
    view: Windows, schema: Schema, columns: ColumnSelection, *, wants_masks: bool
) -> list[_OffsetGroup]:
    """Group the columns by the offsets at which they are read.

    The group with the window's own offsets comes last. It is there even if it has no columns,
    because `mask` and `timesteps` come from it.
    """
    groups: dict[tuple[bytes, bool], _OffsetGroup] = {}

    def group_for(offsets: Array, reaches_final_obs: bool) -> _OffsetGroup:
        key = offsets.tobytes(), reaches_final_obs
        return groups.setdefault(key, _OffsetGroup(offsets, [], [], [], reaches_final_obs))

    start = (1 - view.length if view.pad == "left" else 0) - view.burn_in
    window = group_for(np.arange(start, start + view.burn_in + view.length, dtype=np.int64), False)

    # By whether it is read as `next_obs`, and its path: the group of a column that has `offsets`.
    named_groups: dict[tuple[bool, str], _OffsetGroup] = {}
    view_offsets = view.offsets or {}
    entries = zip(schema.keys_of(view_offsets), view_offsets.items(), strict=True)
    # Shorter names come first, so that the offsets of "obs/wrist" override those of "obs".
    for keys, (name, offsets) in sorted(entries, key=lambda entry: len(entry[0])):
        group = group_for(np.array(offsets, np.int64), keys[0] == OBS and max(offsets) > 0)
        if wants_masks:
            group.mask_names.append(name)
        for path in leaves(part_at(schema.readable, keys)):
            named_groups[keys[0] == NEXT_OBS, path] = group

    for path in columns.paths:
        named_groups.get((False, path), window).paths.append(path)
    for path in columns.next_paths:
        named_groups.get((True, path), window).next_paths.append(path)
    used = [
        group for group in groups.values() if group.paths or group.next_paths or group.mask_names
    ]
    return [*(group for group in used if group is not window), window]


def _checked_offsets(offsets: object) -> dict[str, tuple[int, ...]] | None:
    """Check the `offsets` option, and return it sorted by name, with tuples of ints."""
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
        if isinstance(steps, range):  # `len` overflows for a huge range, so shorten it first.
            steps = steps[: LONGEST_WINDOW + 1]
        if is_list and len(steps) > LONGEST_WINDOW:
            raise UsageError(f"{label} can have at most {LONGEST_WINDOW:,} steps, got more.")
        if not is_list or not len(steps):
            raise UsageError(f"{label} must be a list of at least one step, got {steps!r:.80}.")
        checked[name] = tuple(validation.whole(label, step, -(2**60)) for step in steps)
    return checked
