"""What every sample holds: three episodes, in which each value tells its step's number."""

import numpy as np

# The numbers of each episode's observations. The last is the final one.
EPISODES = [range(10, 14), range(20, 23), range(30, 36)]
ARE_TERMINAL = [True, False, True]
TASKS = ["pick the pear", "öffne die Tür", "pick the pear"]
SIDE = 32


def state(number):
    return np.array([number, -number], np.float32)


def frame(number):
    """Smooth enough for any codec. Its channels differ."""
    ramp = np.arange(SIDE)[:, None, None] // 4 + np.zeros((SIDE, SIDE, 1), int)
    return (ramp + np.array([6 * number, 240 - 6 * number, 100])).astype(np.uint8)


def action(number):
    return np.array([number + 0.5], np.float32)


def reward(number):
    """For the action at that observation."""
    return number / 4
