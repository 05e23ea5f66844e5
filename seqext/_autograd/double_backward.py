"""The backward of a stack's backward, for what torch.nn can express.

With gradients J^T g, and cotangents v for those, it is J v for g, and for the stack's own arguments
the change in J^T g along v. Autograd would run some hundred ops a step to find these. Here only
three linear recurrences go step by step; all else takes every token at once. Names are as in
`cell_derivatives.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, addmm, cat

from .._core.autocast import is_autocast_active
from .._core.inputs import RNNInputs
from .._core.reference import get_acc_dtype
from .._ops import encoding
from .._ops.library import run_forward
from .cell_derivatives import BY_TORCH_OP

type Value = Any  # a tensor, or None for zeros; which it is depends on the cell and the call
type Values = Sequence[Value]
type Weights = dict[str, Value]

# The CPU's saved activations lie in the order of the tokens. csrc/layer.h gives their fields.
READS_SAVED_ACTIVATIONS = True


def is_supported(inputs: RNNInputs) -> bool:
    if inputs.lengths is not None or inputs.reset is not None or inputs.state_grad_clip != math.inf:
        return False
    if inputs.recurrent_masks or inputs.zoneout_masks or inputs.zoneout or inputs.return_all_states:
        return False
    config = inputs.config
    return (
        config.cell.torch_op in BY_TORCH_OP and not config.layer_norm and inputs.input.numel() > 0
    )


def run(
    inputs: RNNInputs, saved: Values, grads: Values, cotangents: Values, needs_grad: Sequence[bool]
) -> list[Value]:
    """From the results' `grads` and a cotangent for each of the op's tensors, returns the gradients
    of both. `saved` is what forward saved, if that is available."""
    config, input = inputs.config, inputs.input
    if is_autocast_active(input):
        with torch.autocast(input.device.type, enabled=False):
            return run(inputs, saved, grads, cotangents, needs_grad)
    if input.itemsize < 4:  # autograd casts the results back
        upcast = [[*map(_upcast, values)] for values in (grads, cotangents)]
        return run(inputs.map_operands(_upcast), (), upcast[0], upcast[1], needs_grad)

    if not (input.is_cpu and READS_SAVED_ACTIVATIONS):
        saved = ()
    settings, _ = encoding.encode_inputs(inputs)
    t_input, t_weights = cotangents[encoding.INPUT], cotangents[settings.weights]
    t_states = cotangents[settings.states] or [None] * config.state_count
    needs_weight_grad = True in needs_grad[settings.weights]
    if config.is_single_step:
        weights = config.select_weights(inputs.weights, 0), config.select_weights(t_weights, 0)
        sweep = _Sweep(config.cell.torch_op, [len(input)], False, *weights)
        initial = inputs.states or inputs.get_initial_states(len(input))
        t_results = sweep.forward_tangent(
            input, t_input, initial, t_states, saved[0][0] if saved else ()
        )[1]
        d_states = sweep.backward_tangent(None, None, grads)
        d_input = sweep.input_grad_tangent() if needs_grad[encoding.INPUT] else None
        d_weights = list(sweep.weight_grad_tangents().values()) if needs_weight_grad else []
    else:
        tangents = t_input, t_states, t_weights
        d_input, d_states, d_weights, t_results = _run_stack(
            inputs, saved, grads, tangents, needs_weight_grad
        )
    results = [d_input, *d_states[: len(inputs.states)], *d_weights]
    results += [None] * (len(cotangents) - len(results)) + list(t_results)
    return [grad if keep else None for grad, keep in zip(results, needs_grad, strict=True)]


def _upcast(value: Value) -> Value:
    return None if value is None else value.to(get_acc_dtype(value.dtype))


def _run_stack(
    inputs: RNNInputs, saved: Values, grads: Values, tangents: Values, needs_weight_grad: bool
) -> Values:
    """Returns the gradients of the input, the states, the weights and `grads`."""
    config, input, batch_sizes = inputs.config, inputs.input, inputs.batch_sizes
    t_x, t_states, t_weights = tangents
    layers, directions = config.num_layers, config.num_directions
    sizes = [input.shape[1]] * len(input) if batch_sizes is None else batch_sizes.tolist()
    if saved:
        histories = list(saved[: layers - 1])
    else:  # for each state, every layer's history
        settings, tensors = encoding.encode_inputs(inputs._replace(return_all_states=True))
        outputs = encoding.decode_outputs(config, run_forward(tensors, settings.flags, 0.0))
        histories = [history for per_layer in outputs.histories for history in per_layer]
    histories = [_flatten_tokens(history) for history in histories]
    initial, masks = (
        inputs.get_initial_states(sizes[0]),
        [_flatten_tokens(x) for x in inputs.dropout_masks],
    )

    x, t_x, t_finals = _flatten_tokens(input), _flatten_tokens(t_x), []
    sweeps: list[_Sweep] = []
    for layer in range(layers):
        x = histories[layer - 1] if layer else x
        if layer and masks:
            x, t_x = x * masks[layer - 1], t_x * masks[layer - 1]
        t_outputs = []
        for d in range(directions):
            weights = [config.select_weights(w, d, layer) for w in (inputs.weights, t_weights)]
            index = len(sweeps)
            sweeps.append(_Sweep(config.cell.torch_op, sizes, bool(d), *weights))
            if saved:
                past = saved[layer - layers][d]
            else:
                past = [both.chunk(directions, 1)[d] for both in histories[layer::layers]]
            states = _select(initial, index), _select(t_states, index)
            t_output, t_final = sweeps[index].forward_tangent(x, t_x, *states, past)
            t_outputs.append(t_output)
            t_finals.append(t_final)
        t_x = cat(t_outputs, 1)

    d_x, t_d_x = _flatten_tokens(grads[0]), _flatten_tokens(None)
    d_states: list[Value] = []
    for layer in reversed(range(layers)):
        pair = sweeps[layer * directions : (layer + 1) * directions]
        for d in reversed(range(directions)):
            outer = [y if y is None else y.chunk(directions, 1)[d] for y in (d_x, t_d_x)]
            d_final = _select(grads[1:], layer * directions + d)
            d_states.insert(0, pair[d].backward_tangent(outer[0], outer[1], d_final))
        t_d_x = _sum(*[sweep.input_grad_tangent() for sweep in pair])
        if layer:
            d_x = _sum(*[sweep.d_x @ sweep.weights["weight_ih"] for sweep in pair])
            if masks:
                d_x, t_d_x = d_x * masks[layer - 1], t_d_x * masks[layer - 1]

    d_weights = [
        d for sweep in sweeps if needs_weight_grad for d in sweep.weight_grad_tangents().values()
    ]
    d_states, t_finals = ([*map(torch.stack, zip(*x, strict=True))] for x in (d_states, t_finals))
    t_results = [t_x.view(*input.shape[:-1], -1), *t_finals]
    return t_d_x.view(input.shape), d_states, d_weights, t_results


class _Sweep:
    """One direction of one layer. Sequences are matrices of tokens, `sizes[t]` at step t."""

    def __init__(
        self, torch_op: str | None, sizes: list[int], reverse: bool, *weights: Weights
    ) -> None:
        self.derivatives, self.sizes, self.reverse = BY_TORCH_OP[torch_op or ""], sizes, reverse
        self.weights, self.tangents = weights

    def forward_tangent(
        self, x: Tensor, t_x: Value, initial: Values, t_initial: Values, past: Value
    ) -> Values:
        """Returns the tangents of the output and of the final states. `past` is the saved
        activations, or else each state's history."""
        w, t_w, derivatives, count = self.weights, self.tangents, self.derivatives, len(initial)
        if isinstance(past, Tensor):
            sizes = [state.shape[1] for state in reversed(initial)]
            saved, *prev = past.split_with_sizes([past.shape[1] - sum(sizes), *sizes], 1)
            prev.reverse()
        else:
            prev = list(initial)
            if len(self.sizes) > 1:
                prev = self._scan(lambda prev, *new: (new, prev), initial, past, self.reverse)[1]
            by_x = _linear(x, w["weight_ih"], w.get("bias_ih"))
            saved = derivatives.compute_activations(
                by_x, _linear(prev[0], w["weight_hh"], w.get("bias_hh"))
            )
        self.x, self.t_x, self.initial, self.h = x, t_x, initial, prev[0]
        self.cell = derivatives(saved, prev)
        t_by_x = _linear(t_x, w["weight_ih"], _linear(x, t_w["weight_ih"], t_w.get("bias_ih")))
        t_by_h = _linear(prev[0], t_w["weight_hh"], t_w.get("bias_hh"))
        if derivatives.sums_projections:
            t_by_x, t_by_h = None, _sum(t_by_x, t_by_h)
        elif t_by_x is None or t_by_x.dim() == 1:
            t_by_x = _sum(torch.zeros_like(self.cell.factors[0]), t_by_x)
        if t_by_h is not None and t_by_h.dim() == 1:
            t_by_h = t_by_h.expand(x.shape[0], -1)
        recurrent, projection = w["weight_hh"].t(), w.get("weight_hr")
        t_by_weight_hr = None
        if projection is not None:
            self.unprojected = self.cell.get_unprojected_output()
            t_by_weight_hr = _linear(self.unprojected, t_w["weight_hr"], None)

        def step(
            t_prev: Values, t_x: Value, t_r: Value, t_by_weight_hr: Value, *factors: Tensor
        ) -> Values:
            t_r = _add_matmul(t_prev[0], recurrent, t_r)
            t_carried = t_new = derivatives.jvp(factors, t_x, t_r, t_prev)
            if projection is not None:
                t_carried = _linear(t_new[0], projection, t_by_weight_hr), *t_new[1:]
            return t_carried, (t_r, *t_prev, *t_new)

        sequences = t_by_x, t_by_h, t_by_weight_hr, *self.cell.factors
        t_final, (t_r, *outputs) = self._scan(
            step, self._fill_zeros(t_initial), sequences, self.reverse
        )
        self.forward_tangents = t_by_x, t_r, outputs[:count], outputs[count:]
        t_output = outputs[count]
        return t_output if projection is None else _linear(
            t_output, projection, t_by_weight_hr
        ), t_final

    def backward_tangent(self, d_output: Value, t_d_output: Value, d_final: Values) -> Values:
        """Runs backward, then its tangent, which it returns for the initial states."""
        t_w, nothing = self.tangents, [None] * len(d_final)
        backward = self._backward(self._fill_zeros(d_final), d_output, (None, None, None, *nothing))
        self.d_x, self.d_r, self.d_h, *d_new = backward[1]
        t_x, t_r, t_prev = self.cell.jvp_of_vjp(*self.forward_tangents, d_new, self.d_r)
        t_prev = _add_matmul(self.d_r, t_w["weight_hh"], t_prev[0]), *t_prev[1:]
        if len(self.sizes) == 1 and t_d_output is None and "weight_hr" not in t_w:
            self.t_d_x, self.t_d_r = t_r if t_x is None else t_x, t_r  # nothing comes from later
            return _add_matmul(t_r, self.weights["weight_hh"], t_prev[0]), *t_prev[1:]
        t_unprojected = _add_matmul(self.d_h, t_w.get("weight_hr"), None)
        backward = self._backward(
            self._fill_zeros(nothing), t_d_output, (t_unprojected, t_x, t_r, *t_prev)
        )
        self.t_d_x, self.t_d_r, self.t_d_h = backward[1][:3]
        return backward[0]

    def _backward(self, d_final: Values, d_output: Value, additions: Values) -> Values:
        """`additions` are to the gradients of h before any projection, of the two projections,
        and of the previous states. Returns the initial states' gradients; then for all tokens those
        of the projections, of h, and of the cell's new states."""
        derivatives, count = self.derivatives, len(d_final)
        recurrent, projection = self.weights["weight_hh"], self.weights.get("weight_hr")

        def step(d_new: Values, d_output: Value, *rest: Value) -> Values:
            d_unprojected = d_h = d_new[0] if d_output is None else d_new[0] + d_output
            if projection is not None:
                d_unprojected = _add_matmul(d_h, projection, rest[0])
            d_new = d_unprojected, *d_new[1:]
            d_x, d_r, d_prev = derivatives.vjp(rest[3 + count :], d_new)
            if rest[2] is not None:
                d_x, d_r = _sum(d_x, rest[1]), d_r.add_(rest[2])
                d_prev = list(map(_sum, d_prev, rest[3:]))
            outputs = d_x, d_r, None if projection is None else d_h, *d_new
            return (_add_matmul(d_r, recurrent, d_prev[0]), *d_prev[1:]), outputs

        sequences = d_output, *additions, *self.cell.factors
        d_initial, (d_x, d_r, *rest) = self._scan(step, d_final, sequences, not self.reverse)
        return d_initial, (d_r if d_x is None else d_x, d_r, *rest)

    def input_grad_tangent(self) -> Tensor:
        by_weight = _add_matmul(self.d_x, self.tangents["weight_ih"], None)
        return _add_matmul(self.t_d_x, self.weights["weight_ih"], by_weight)

    def weight_grad_tangents(self) -> Weights:
        """In the order of the weights."""
        t_prev, t_new = self.forward_tangents[2:]
        grads = {
            "weight_ih": _add_outer_products(self.t_d_x, self.x, self.d_x, self.t_x),
            "weight_hh": _add_outer_products(self.t_d_r, self.h, self.d_r, t_prev[0]),
        }
        if "bias_ih" in self.weights:
            grads["bias_ih"] = total = self.t_d_x.sum(0)
            grads["bias_hh"] = total if self.derivatives.sums_projections else self.t_d_r.sum(0)
        if "weight_hr" in self.weights:
            grads["weight_hr"] = _add_outer_products(
                self.t_d_h, self.unprojected, self.d_h, t_new[0]
            )
        return grads

    def _fill_zeros(self, states: Values) -> Values:
        pairs = zip(states, self.initial, strict=True)
        return [torch.zeros_like(like) if state is None else state for state, like in pairs]

    def _scan(
        self, step: Callable[..., Values], carry: Values, sequences: Values, reverse: bool
    ) -> Values:
        """`step` takes the carry's active rows and its part of each sequence, and returns the next
        carry and its outputs. Returns the last carry, and the outputs as sequences."""
        sizes, outputs = self.sizes, []
        if len(sizes) == 1:
            return step(carry, *sequences)
        parts = [[None] * len(sizes) if x is None else x.split(sizes) for x in sequences]
        steps = list(zip(sizes, *parts, strict=True))
        for active_size, *step_inputs in reversed(steps) if reverse else steps:
            if active_size == sizes[0]:
                carry, values = step(carry, *step_inputs)
            else:
                new, values = step([state[:active_size] for state in carry], *step_inputs)
                carry = [cat([a, b[active_size:]]) for a, b in zip(new, carry, strict=True)]
            outputs.append(values)
        columns = zip(*(reversed(outputs) if reverse else outputs), strict=True)
        return carry, [None if column[0] is None else cat(column) for column in columns]


def _flatten_tokens(sequence: Value) -> Value:
    return None if sequence is None else sequence.flatten(0, -2)


def _select(states: Values, index: int) -> Values:
    return [None if state is None else state[index] for state in states]


def _sum(a: Value, b: Value = None) -> Value:
    return a if b is None else b if a is None else a + b


def _add_matmul(a: Value, b: Value, plus: Value) -> Value:
    if a is None or b is None:
        return plus
    return a.mm(b) if plus is None else addmm(plus, a, b)


def _linear(x: Value, weight: Value, plus: Value) -> Value:
    return plus if x is None or weight is None else _add_matmul(x, weight.t(), plus)


def _add_outer_products(a: Tensor, b: Tensor, c: Tensor, d: Value) -> Tensor:
    """a^T b + c^T d."""
    first = a.t().mm(b)
    return first if d is None else first.addmm_(c.t(), d)
