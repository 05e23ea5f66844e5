"""Recurrent PPO, on a task that needs memory.

Each episode shows a cue, left or right, then a corridor of random length, and pays for turning that
way at its end. An agent without memory wins half the time.

Episodes end at different steps in each environment, and the state must be cleared there. torch.nn
needs a Python loop over the steps for that. With `reset=`, a whole rollout is one call.
"""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import seqext
from common import libraries, options, print_table, train

ENVIRONMENTS, ROLLOUT, EPOCHS, UNITS = 16, 64, 8, 64
SHORTEST, LONGEST = 3, 12
DISCOUNT, TRACE, CLIP = 0.95, 0.9, 0.2

State = tuple[Tensor, Tensor] | None


class Corridors:
    """Environments that step together, and restart each on its own."""

    def __init__(self, count: int) -> None:
        self.cue, self.left = torch.zeros(2, count, dtype=torch.long)
        self._restart(torch.ones(count, dtype=torch.bool))

    def _restart(self, ended: Tensor) -> None:
        self.first = ended
        self.cue = torch.randint_like(self.cue, 2).where(ended, self.cue)
        self.left = torch.randint_like(self.left, SHORTEST, LONGEST + 1).where(ended, self.left)

    def observe(self) -> Tensor:
        """The cue, at an episode's first step only, and whether this step is its last."""
        return torch.stack([self.first * (2.0 * self.cue - 1), self.left == 1], 1)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """The reward, and whether the episode has ended."""
        self.left = self.left - 1
        ended = self.left == 0
        reward = ended * torch.where(action == self.cue, 1.0, -1.0)
        self._restart(ended)
        return reward, ended


class Agent(nn.Module):
    def __init__(self, library: ModuleType) -> None:
        super().__init__()
        self.embed = nn.Linear(2, UNITS)
        self.memory = library.LSTM(UNITS, UNITS)
        self.actor, self.critic = nn.Linear(UNITS, 2), nn.Linear(UNITS, 1)

    def forward(self, seen: Tensor, first: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """Logits and values, from (steps, environments) of observations and episode starts."""
        x = self.embed(seen)
        if isinstance(self.memory, seqext.LSTM):
            y, state = self.memory(x, state, reset=first)
        else:
            steps = []
            for step, keep in zip(x.split(1), ~first[..., None], strict=True):
                output, state = self.memory(step, state and (state[0] * keep, state[1] * keep))
                steps.append(output)
            y = torch.cat(steps)
        return self.actor(y), self.critic(y).squeeze(2), state


@torch.no_grad()
def play(agent: Agent, world: Corridors, state: State, steps: int) -> tuple[list[Tensor], State]:
    """Observations, starts, actions, their log-probabilities, values, rewards and ends."""
    rows = []
    for _ in range(steps):
        seen, first = world.observe(), world.first
        logits, value, state = agent(seen[None], first[None], state)
        policy = Categorical(logits=logits[0], validate_args=False)
        action = policy.sample()
        rows.append((seen, first, action, policy.log_prob(action), value[0], *world.step(action)))
    return [torch.stack(column) for column in zip(*rows, strict=True)], state


def advantages(values: Tensor, rewards: Tensor, ended: Tensor, last_value: Tensor) -> Tensor:
    """Generalised advantage estimates."""
    carried = DISCOUNT * ~ended
    actual = rewards + carried * torch.cat([values[1:], last_value]) - values
    for t in reversed(range(len(actual) - 1)):
        actual[t] += TRACE * carried[t] * actual[t + 1]
    return actual


def losses(agent: Agent) -> Iterator[Tensor]:
    world, state = Corridors(ENVIRONMENTS), None
    while True:
        start = state
        (seen, first, actions, old, values, *outcomes), state = play(agent, world, state, ROLLOUT)
        with torch.no_grad():
            last_value = agent(world.observe()[None], world.first[None], state)[1]
        gain = advantages(values, *outcomes, last_value)
        returns, gain = values + gain, (gain - gain.mean()) / (gain.std() + 1e-8)
        for _ in range(EPOCHS):
            logits, predicted, _ = agent(seen, first, start)
            policy = Categorical(logits=logits, validate_args=False)
            ratio = (policy.log_prob(actions) - old).exp()
            objective = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
            yield (
                0.5 * (predicted - returns).square() - objective - 0.01 * policy.entropy()
            ).mean()


def main() -> None:
    args, rows = options(__doc__, steps=320).parse_args(), []
    for name, library in libraries(args):
        agent = Agent(library)
        seconds = train(agent, losses(agent), args.steps, name, rate=0.01, max_norm=0.5)
        *_, rewards, ended = play(agent, Corridors(256), None, 4 * LONGEST)[0]
        rows.append([name, f"{(rewards[ended] > 0).float().mean():.1%}", f"{seconds:.1f} s"])
    print_table(["layer", "episodes won", "playing and training"], rows)


if __name__ == "__main__":
    main()
