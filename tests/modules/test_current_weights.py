"""Every call uses the weights as they are now, however they were changed."""

import types

import pytest
import torch
from support import CELL_TYPES, Case, assert_uses_fused_op, each_module, flatten, make_module
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import seqext


def write_data(module, name):
    getattr(module, name).data.mul_(0.5)


def replace_data(module, name):
    weight = getattr(module, name)
    weight.data = torch.randn_like(weight).t().contiguous().t()


def fused_adam(module, name):
    for parameter in module.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(module.parameters(), 0.1, fused=True).step()


def assign(module, name):
    module.load_state_dict({k: v * 0.5 for k, v in module.state_dict().items()}, assign=True)


def from_vector(module, name):
    vector = nn.utils.parameters_to_vector(module.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 0.5, module.parameters())


def pruned(module, name):
    prune.l1_unstructured(module, name, 0.5)


def old_weight_norm(module, name):
    nn.utils.weight_norm(module, name)
    write_data(module, name + "_g")


def new_weight_norm(module, name):
    parametrizations.weight_norm(module, name).parametrizations[name].original0.data.mul_(0.5)


def parametrized(module, name):
    nn.utils.parametrize.register_parametrization(module, name, nn.Tanh())


def weight_drop(module, name):
    module.raw = module._parameters.pop(name)
    module.register_forward_pre_hook(
        lambda module, args: setattr(module, name, nn.functional.dropout(module.raw))
    )


CHANGES = [write_data, replace_data, fused_adam, assign, from_vector, pruned]
CHANGES += [old_weight_norm, new_weight_norm, parametrized, weight_drop]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", CHANGES)
@each_module()
def test_change(case, change):
    values = []
    for library in (seqext, nn):
        module = case.module(library)
        before = case.run(module)
        change(module, "weight_hh" if case.cell else "weight_hh_l0")
        for _ in range(2):  # the second round finds anything kept from the first
            after = case.run_fused(module)[0] if library is seqext else case.run(module)
            for parameter in module.parameters():
                parameter.data.mul_(0.9)
        assert not torch.allclose(before["result 0"], after["result 0"])
        values.append(after)
    assert_close(*values)


@each_module()
def test_functional_call(case):
    fused_module, torch_module, x = case.module(), case.module(nn), case.tensors()[0]
    own = fused_module(x)
    weights = {
        name: torch.randn_like(p, requires_grad=True) for name, p in fused_module.named_parameters()
    }
    with assert_uses_fused_op():
        results = [
            torch.func.functional_call(m, weights, x)[0] for m in (fused_module, torch_module)
        ]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), list(weights.values())) for y in results))
    assert_close(fused_module(x), own, rtol=0, atol=0)


@each_module(input=7)
def test_tied_weights(case):
    modules, end = [case.module(), case.module(nn)], "" if case.cell else "_l0"
    for module in modules:
        setattr(module, "weight_hh" + end, getattr(module, "weight_ih" + end))
    assert_close(case.run_fused(modules[0])[0], case.run(modules[1]))


@pytest.mark.parametrize("name", ["bias_ih", "bias_hh"])
def test_cell_with_one_bias(name):
    fused_module, torch_module, x = seqext.GRUCell(3, 4), nn.GRUCell(3, 4), torch.randn(2, 3)
    torch_module.load_state_dict(fused_module.state_dict())
    setattr(fused_module, name, None)
    setattr(torch_module, name, None)
    with assert_uses_fused_op():
        assert_close(fused_module(x), torch_module(x))


def masked(module):
    module._flat_weights[1] = module.weight_hh_l0 * (module.weight_hh_l0 > 0)


def new_list(module):
    module._flat_weights = [getattr(module, name).tanh() for name in module._flat_weights_names]


def low_rank(module):
    if hasattr(module, "weight_hh_l0"):
        module.left = nn.Parameter(module.weight_hh_l0.detach()[:, :2].clone())
        module.right = nn.Parameter(module.weight_hh_l0.detach()[:2].clone())
        del module.weight_hh_l0
    module._flat_weights[1] = module.left @ module.right


def plain_bias(module, name):
    module.bias_ih_l0 = module._parameters.pop("bias_ih_l0").detach()


@pytest.mark.parametrize("earlier", [write_data, assign, plain_bias])
@pytest.mark.parametrize("put", [masked, new_list, low_rank])
@pytest.mark.parametrize("cell_type", CELL_TYPES[:3])
def test_subclass_that_fills_flat_weights(cell_type, put, earlier):
    case, values = Case(cell_type, dtype=torch.float64, arguments={"num_layers": 2}), []
    for base in (getattr(seqext, cell_type), getattr(nn, cell_type)):

        class Mine(base):
            fills = False

            def forward(self, *arguments):
                if self.fills:
                    put(self)
                return super().forward(*arguments)

        module = case.module(types.SimpleNamespace(**{cell_type: Mine}))
        earlier(module, "weight_hh_l0")
        plain = case.run(module)
        module.fills = True
        values.append(case.run(module) if base.__module__[0] == "t" else case.run_fused(module)[0])
        assert not torch.allclose(plain["result 0"], values[-1]["result 0"])
    assert_close(*values)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("layer_norm", [False, True])
@each_module()
def test_data_swapped_for_forward_and_back_before_backward(case, layer_norm, order):
    actual = []
    for swaps_back in (True, False):
        module = Case(**vars(case) | {"arguments": {"layer_norm": layer_norm}}).module()
        leaves = [*(x.requires_grad_() for x in case.tensors()), *module.parameters()]
        clean = [(p, p.data) for p in module.parameters()]
        for parameter, value in clean:
            parameter.data = value + torch.randn_like(value) / 4
        with assert_uses_fused_op():
            values = case.apply(module, *leaves[: -len(clean)])
        for parameter, value in clean * swaps_back:
            parameter.data = value
        for left in reversed(range(order)):
            total = sum(value.sin().sum() for value in values)
            values = torch.autograd.grad(total, leaves, create_graph=left > 0)
        actual.append(values)
    assert_close(*actual)


@pytest.mark.parametrize("cell", [True, False])
def test_data_swapped_at_every_step_of_a_loop(cell):
    xs, actual = torch.randn(4, 1, 3, 5, dtype=torch.float64), []
    for library in (seqext, nn):
        torch.manual_seed(1)
        module = make_module(
            library, "GRU", 5, 7, *[2] * (not cell), cell=cell, dtype=torch.float64
        )
        state = None
        for x in xs:
            for parameter in module.parameters():
                parameter.data = torch.randn_like(parameter) / 3
            state = flatten(module(x[0] if cell else x, state))[-1]
        actual.append(torch.autograd.grad(state.sin().sum(), list(module.parameters())))
    assert_close(*actual)
