"""The example of recurrent RL."""

import torch
from examples_support import figures, run
from support import OpLog
from torch import nn

import agent
import seqext


def test_one_call_with_resets_is_the_loop():
    fused_module, torch_module = agent.Agent(seqext), agent.Agent(nn)
    torch_module.load_state_dict(fused_module.state_dict())
    world = agent.Corridors(5)
    state = agent.play(fused_module, world, None, 2)[1]
    seen, first, *_ = agent.play(fused_module, world, state, 30)[0]
    with OpLog() as log:
        torch.testing.assert_close(
            fused_module(seen, first, state), torch_module(seen, first, state)
        )
    assert log.names == ["forward"] and first.any()


def test_it_learns_to_remember():
    assert figures(run(agent))["seqext"][0] > 95  # 50 without memory
