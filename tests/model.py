"""The slow, obvious twin of a table and its views: lists of steps, and loops over them."""

import math
from dataclasses import dataclass, field

import numpy as np

import diskreplay as dr

# Wide enough for chunks of four rows, so that every read crosses chunks.
WIDTH = 150
WINDOW_EXTRAS = ["step_ids", "masks"]
TRANSITION_EXTRAS = ["timesteps", "returns_to_go", "spans", "next_actions"]


def frame(value):
    return np.full(WIDTH, value, np.float32)


@dataclass(eq=False)
class Episode:
    steps: list = field(default_factory=list)
    finished: bool = False
    deleted: bool = False
    meta: dict = field(default_factory=dict)
    is_streamed: bool = False
    previous: "Episode | None" = None
    id: int | None = None


@dataclass(eq=False)
class Step:
    tag: int
    obs: float
    given_next_obs: float | None
    reward: float
    terminated: bool = False
    truncated: bool = False
    episode: Episode | None = None
    t: int = 0
    id: int | None = None

    def join(self, episode):
        self.episode, self.t = episode, len(episode.steps)
        episode.steps.append(self)
        episode.finished = self.terminated or self.truncated

    @property
    def next_obs(self):
        later = self.episode.steps[self.t + 1 :]
        return later[0].obs if self.given_next_obs is None and later else self.given_next_obs

    def row(self):
        row = {
            "obs": frame(self.obs),
            "tag": self.tag,
            "actions": -self.tag,
            "text": f"step {self.tag}",
            "rewards": np.float32(self.reward),
            "terminateds": self.terminated,
            "truncateds": self.truncated,
        }
        if self.given_next_obs is not None:
            row["next_obs"] = frame(self.given_next_obs)
        return row


BLANK = Step(0, 0.0, 0.0, 0.0).row() | {"text": ""}


def columns(steps):
    rows = [step.row() for step in steps]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def is_known(step):
    return step.next_obs is not None or step.terminated


def expected(view, step, live, *, with_next_obs, extras=()):
    """What `view` gives for `step`, or None if it cannot be drawn. `live` has steps, in order."""
    if isinstance(view, dr.Transitions):
        return transition(view, step, live, extras)
    found = (across if view.across_episodes else window)(view, step, live, with_next_obs)
    return found and {k: v for k, v in found.items() if k in extras or k not in WINDOW_EXTRAS}


def return_to_go(step, gamma):
    return sum(each.reward * gamma**k for k, each in enumerate(step.episode.steps[step.t :]))


def transition(view, step, live, extras):
    steps = step.episode.steps

    def stack(last, count):
        times = range(last - count + 1, last + 1)
        return [frame(0 if t < 0 and view.fill == "zero" else steps[max(t, 0)].obs) for t in times]

    if (
        not is_known(step)
        or steps[max(step.t - view.frame_stack + 1, 0)] not in live
        or ("returns_to_go" in extras and not step.episode.finished)
    ):
        return None
    span = [each for each in steps[step.t : step.t + view.n_step] if is_known(each)]
    last, obs = span[-1], stack(step.t, view.frame_stack)
    next_obs = [*stack(last.t, view.frame_stack - 1), frame(last.next_obs or 0)]
    taken = [each for each in steps[last.t + 1 : last.t + 2] if each.obs == last.next_obs]
    more = {
        "timesteps": step.t,
        "returns_to_go": return_to_go(step, view.gamma),
        "spans": len(span),
        "next_actions": taken[0].row()["actions"] if taken else 0,
    }
    return step.row() | {
        "obs": obs if view.frame_stack > 1 else obs[0],
        "next_obs": next_obs if view.frame_stack > 1 else next_obs[0],
        "rewards": sum(each.reward * view.gamma**k for k, each in enumerate(span)),
        "terminateds": last.terminated,
        "truncateds": last.truncated,
        "discounts": 0 if last.terminated else view.gamma ** len(span),
        **{name: value for name, value in more.items() if name in extras},
    }


def goals_ahead(step):
    """The observations that can be the step's goal, by their distance."""
    later = [each.next_obs for each in step.episode.steps[step.t :]]
    return [step.obs, *(obs for obs in later if obs is not None)]


def across(view, step, live, with_next_obs):
    episodes = list(episodes_of(live))

    def following(episode):
        if episode.is_streamed:
            return next((each for each in episodes if each.previous is episode), None)
        later = episodes[episodes.index(episode) + 1 :]
        return next((each for each in later if not each.is_streamed), None)

    usable, episode = [], step.episode
    while episode is not None:
        usable += [s for s in episode.steps if s in live and (is_known(s) or not with_next_obs)]
        episode = following(episode)
    if step not in usable or step.t % view.stride:
        return None
    steps = usable[usable.index(step) :][: view.length]
    rows = [
        each.row()
        | {"next_obs": frame(each.next_obs or 0), "timesteps": each.t, "step_ids": each.id}
        | {"mask": True, "is_first": each.t == 0}
        for each in steps
    ]
    names = [name for name in rows[0] if with_next_obs or name != "next_obs"]
    return {n: [row[n] for row in rows] for n in names} if len(rows) == view.length else None


def window(view, step, live, with_next_obs):
    steps = step.episode.steps
    usable = [each.t for each in steps if each in live and (is_known(each) or not with_next_obs)]
    last_offset = max([view.length - 1, *map(max, (view.offsets or {}).values())])
    if (
        step.t not in usable
        or step.t % view.stride
        or (view.pad is None and step.t + view.length - 1 not in usable)
        or (view.complete and not step.episode.finished and step.t + last_offset not in usable)
        or (view.returns_to_go and not step.episode.finished)
    ):
        return None

    def row_at(t):
        if t not in usable and view.fill == "zero":
            return BLANK | {"timesteps": 0, "returns_to_go": 0}
        source = steps[min(usable, key=lambda other: abs(other - t))]
        return source.row() | {
            "next_obs": frame(source.next_obs or 0),
            "timesteps": source.t,
            "returns_to_go": return_to_go(source, view.gamma),
        }

    start = step.t - view.length + 1 if view.pad == "left" else step.t
    times = range(start - view.burn_in, start + view.length)
    names = [name for name in BLANK if with_next_obs or name != "next_obs"]
    names += ["timesteps", "returns_to_go"] if view.returns_to_go else ["timesteps"]
    rows = [row_at(t) for t in times]
    found = {name: [row[name] for row in rows] for name in names}
    observations = {each.t: each.obs for each in steps if each in live}
    if steps[-1].next_obs is not None:
        observations[len(steps)] = steps[-1].next_obs

    def obs_at(t):
        nearest = min(observations, key=lambda other: abs(other - t))
        return frame(observations[nearest] if t == nearest or view.fill == "edge" else 0)

    masks = {}
    for name, offsets in (view.offsets or {}).items():
        reached = [step.t + offset for offset in offsets]
        found[name] = [obs_at(t) if name == "obs" else row_at(t)[name] for t in reached]
        masks[name] = [t in (observations if name == "obs" else usable) for t in reached]
    step_ids = [steps[t].id if t in usable else -1 for t in times]
    return found | {"mask": [t in usable for t in times], "step_ids": step_ids, "masks": masks}


class Table:
    """What one writing handle sees: the committed steps, its buffered ones, and its staged ones.

    A stage is stored by episode. It ends at a tenth of the capacity, and at any other kind of add.
    """

    def __init__(self, capacity):
        self.capacity = capacity
        self.committed = []
        self.buffered = []
        self.staged = []
        self.staged_kind = None
        self.tails = {}

    @property
    def unflushed(self):
        return self.buffered + [s for steps in episodes_of(self.staged).values() for s in steps]

    @property
    def live(self):
        return self._newest(self.committed + self.unflushed)

    def close_stage(self):
        self.buffered, self.staged = self.unflushed, []

    def add_episode(self, steps):
        self.close_stage()
        self.buffered += steps

    def add(self, steps, stream):
        self.add_episode([self._continued(step, stream) for step in steps])

    def stage(self, steps_and_streams, kind):
        if kind != self.staged_kind or 10 * len(self.staged) >= (self.capacity or math.inf):
            self.close_stage()
        self.staged += [self._continued(*each) for each in steps_and_streams]
        self.staged_kind = kind

    def _continued(self, step, stream):
        tail = self.tails.get(stream)
        continues = tail and not (tail.finished or tail.deleted)
        if not continues or tail.steps[-1].given_next_obs not in (None, step.obs):
            tail = self.tails[stream] = Episode(is_streamed=True, previous=tail)
        step.join(tail)
        return step

    def end_episode(self, stream):
        if stream in self.tails:
            self.tails[stream].finished = True

    def commit(self, steps):
        self.committed = self._newest(self.committed + steps)

    def flush(self):
        self.commit(self.unflushed)
        self.buffered, self.staged = [], []

    def delete(self, episode):
        """Its steps that are not flushed begin another episode."""
        episode.deleted = True
        self.close_stage()
        if moved := [step for step in self.buffered if step.episode is episode]:
            rest = Episode(is_streamed=True)
            for step in moved:
                step.join(rest)
            rest.finished = episode.finished
            self.tails = {s: rest if tail is episode else tail for s, tail in self.tails.items()}
            for later in episodes_of(self.buffered):
                later.previous = rest if later.previous is episode else later.previous
        self.commit([])

    def resize(self, capacity):
        self.capacity = capacity
        self.commit([])

    def relabel(self, reward_of):
        """Steps that are not live have no new reward, and so count for no return."""
        live = set(self.live)
        for episode in {*episodes_of(self.live), *self.tails.values()}:
            for step in episode.steps:
                step.reward = reward_of(step.tag) if step in live else 0

    def snapshot(self):
        """A function that puts all that is committed back as it is now."""
        committed, capacity = list(self.committed), self.capacity
        episodes = {
            each: (list(each.steps), each.finished, each.meta, [s.reward for s in each.steps])
            for each in episodes_of(committed)
        }

        def restore():
            self.committed, self.capacity, self.tails = list(committed), capacity, {}
            for episode, (steps, finished, meta, rewards) in episodes.items():
                episode.steps, episode.finished, episode.meta = list(steps), finished, meta
                episode.deleted = False
                for step, reward in zip(steps, rewards, strict=True):
                    step.reward = reward

        return restore

    def _newest(self, steps):
        kept = [step for step in steps if not step.episode.deleted]
        return kept if self.capacity is None else kept[-self.capacity :]


def episodes_of(steps):
    """Each episode's steps among `steps`, in the order of their oldest."""
    found = {}
    for step in steps:
        found.setdefault(step.episode, []).append(step)
    return found
