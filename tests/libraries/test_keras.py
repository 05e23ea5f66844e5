"""Keras's recurrent layers under `enable()`, compared with Keras's own path."""

import contextlib
import warnings
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from support import count_cpu_calls, flatten
from torch.testing import assert_close

import seqext
from seqext._patch import profiling

keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Layer .* mask attached"),
]

BATCH_SIZE, SEQ_LEN, INPUT_SIZE, UNITS = 6, 5, 3, 7
# Unmasked, padded at the end, padded at the front, with gaps, fully masked, and one step.
MASK = torch.tensor(
    [[int(bit) for bit in row] for row in ("11111", "11100", "00111", "01010", "00000", "00100")]
).bool()
each_layer = pytest.mark.parametrize("name", ["LSTM", "GRU", "SimpleRNN"])
each_mask = pytest.mark.parametrize("mask", [None, MASK], ids=["unmasked", "masked"])


def make_layer(name, **options):
    return getattr(layers, name)(UNITS, bias_initializer="random_normal", **options)


def run_layer(make, state_count=0, call_count=1, **arguments):
    """Returns the results and gradients of a new layer from fixed seeds."""
    keras.utils.set_random_seed(0)
    layer, results = make(), []
    for _ in range(call_count):
        x = torch.randn(BATCH_SIZE, SEQ_LEN, INPUT_SIZE, requires_grad=True)
        states = [torch.randn(BATCH_SIZE, UNITS, requires_grad=True) for _ in range(state_count)]
        outputs = flatten(layer(x, initial_state=states or None, **arguments))
        loss = sum((y * torch.randn(y.shape)).sum() for y in outputs)
        leaves = [x, *states, *(weight.value for weight in layer.trainable_weights)]
        results += [*outputs, *torch.autograd.grad(loss, leaves)]
    return results


@pytest.fixture
def assert_matches_keras(get_reported_paths):
    def check(make, path="fused", tolerance=2e-5, **arguments):
        expected = run_layer(make, **arguments)
        with seqext.enable():
            actual = run_layer(make, **arguments)
        assert set(get_reported_paths("Keras")) == {path}
        assert_close(actual, expected, rtol=tolerance, atol=tolerance)

    return check


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_sequences": True},
        {"return_sequences": True, "return_state": True, "go_backwards": True},
        {"return_state": True, "go_backwards": True},
        {"return_sequences": True, "zero_output_for_mask": True},
        {"return_state": True, "zero_output_for_mask": True},
        {"return_sequences": True, "unroll": True},
        {"use_bias": False},
        {"dropout": 0.4, "recurrent_dropout": 0.4},
    ],
    ids=lambda options: "-".join(options),
)
@each_mask
@each_layer
def test_arguments(name, mask, options, assert_matches_keras):
    state_count = 1 + (name == "LSTM")
    assert_matches_keras(lambda: make_layer(name, **options), mask=mask, state_count=state_count)


@each_mask
@each_layer
def test_stateful(name, mask, assert_matches_keras):
    assert_matches_keras(lambda: make_layer(name, stateful=True), mask=mask, call_count=3)


@each_mask
@each_layer
def test_input_dropout_draws_the_masks_of_keras(name, mask, assert_matches_keras):
    assert_matches_keras(
        lambda: make_layer(name, dropout=0.4), mask=mask, training=True, call_count=2
    )


@each_mask
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_simple_rnn_with_recurrent_dropout(activation, mask, assert_matches_keras):
    options = {"activation": activation, "dropout": 0.3, "recurrent_dropout": 0.4}
    assert_matches_keras(lambda: make_layer("SimpleRNN", **options), mask=mask, training=True)


@pytest.mark.parametrize("merge_mode", ["concat", None])
@pytest.mark.parametrize("return_sequences", [False, True])
@each_mask
@each_layer
def test_bidirectional(name, mask, return_sequences, merge_mode, assert_matches_keras):
    def make():
        return layers.Bidirectional(make_layer(name, return_sequences=return_sequences), merge_mode)

    assert_matches_keras(make, mask=mask, state_count=2 + 2 * (name == "LSTM"))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_builtin_cell_in_rnn(name, assert_matches_keras):
    assert_matches_keras(lambda: layers.RNN(make_layer(name), return_state=True), mask=MASK)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-6), ("mixed_bfloat16", 0.1), ("mixed_float16", 0.02)]
)
@each_mask
@each_layer
def test_dtype_policies(name, mask, dtype, tolerance, assert_matches_keras):
    # In float64, only Keras's generic loop runs.
    options = {"use_cudnn": False} if dtype == "float64" and name != "SimpleRNN" else {}
    assert_matches_keras(
        lambda: make_layer(name, dtype=dtype, **options), tolerance=tolerance, mask=mask
    )


COMPILED_CASES = [
    ("GRU", {"reset_after": False}),
    ("GRU", {"reset_after": False, "use_bias": False, "go_backwards": True}),
    ("GRU", {"recurrent_activation": "hard_sigmoid", "activation": "softsign"}),
    ("GRU", {"dropout": 0.3, "recurrent_dropout": 0.3}),
    ("GRU", {"reset_after": False, "recurrent_dropout": 0.3, "stateful": True}),
    ("LSTM", {"activation": "relu"}),
    ("LSTM", {"recurrent_activation": "hard_sigmoid", "dropout": 0.3}),
    ("LSTM", {"dropout": 0.3, "recurrent_dropout": 0.3}),
    ("LSTM", {"activation": lambda x: keras.activations.relu(x, max_value=0.5)}),
    *(
        ("SimpleRNN", {"activation": activation})
        for activation in ("linear", "sigmoid", "elu", "selu", "gelu", "silu", "softplus")
    ),
    *(("SimpleRNN", {"activation": name}) for name in ("leaky_relu", "relu6", "mish", "softmax")),
]


@each_mask
@pytest.mark.parametrize(("name", "options"), COMPILED_CASES)
def test_other_equations_are_compiled(name, options, mask, assert_matches_keras):
    def make():
        return make_layer(name, return_sequences=True, return_state=True, **options)

    state_count = 0 if "stateful" in options else 1 + (name == "LSTM")
    assert_matches_keras(make, mask=mask, training=True, state_count=state_count, call_count=2)


def test_compiled_step_reads_the_weights_of_an_activation_layer(assert_matches_keras):
    def make():
        activation = layers.PReLU("random_normal")
        activation.build((None, UNITS))
        return make_layer("SimpleRNN", activation=activation)

    assert_matches_keras(make)


def test_compiled_step_under_mixed_precision(assert_matches_keras):
    options = {"reset_after": False, "dtype": "mixed_bfloat16"}
    assert_matches_keras(lambda: make_layer("GRU", **options), tolerance=0.1, mask=MASK)


def test_activation_with_a_state_falls_back(assert_matches_keras):
    def make():
        return make_layer("SimpleRNN", activation=layers.GaussianNoise(0.1, seed=1))

    path = "Keras: its activation is a layer with a state"
    assert_matches_keras(make, path, tolerance=0, training=True)


def test_cell_with_a_regularizer_falls_back(assert_matches_keras):
    path = "Keras: its cell has hooks or an activity_regularizer"
    assert_matches_keras(
        lambda: layers.RNN(make_layer("GRUCell", activity_regularizer="l2")), path, tolerance=0
    )


def test_other_backend_is_unchanged_and_noted(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with mock.patch.object(profiling, "profiler") as profiler, seqext.enable():
        assert not hasattr(layers.LSTM.inner_loop, "__wrapped__")
    note = f"Keras {keras.__version__}: its backend is jax, not torch"
    profiler.record_note.assert_called_once_with(note)


def test_invalid_state_raises_the_original_error():
    layer, x, errors = make_layer("GRU"), torch.randn(2, SEQ_LEN, INPUT_SIZE), []
    for switch in (seqext.disable, seqext.enable):
        with switch(), pytest.raises(RuntimeError) as error:
            layer(x, initial_state=[torch.zeros(2, UNITS + 1)])
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def fit_model():
    keras.utils.set_random_seed(0)
    tokens = np.random.randint(4, size=(16, SEQ_LEN))  # 0 is masked
    model = keras.Sequential(
        [
            keras.Input((SEQ_LEN,), dtype="int32"),
            layers.Embedding(4, INPUT_SIZE, mask_zero=True),
            layers.Bidirectional(make_layer("LSTM", return_sequences=True, dropout=0.2)),
            make_layer("GRU"),
            layers.Dense(1),
        ]
    )
    model.compile("sgd", "mse")
    model.fit(tokens, tokens.sum(1) / 10, batch_size=4, epochs=2, verbose=0)
    return model, tokens


def test_fit_matches_keras_and_saves_without_seqext(tmp_path):
    expected, tokens = fit_model()
    with seqext.enable(), count_cpu_calls() as get_call_count:
        actual, _ = fit_model()
        assert get_call_count() >= 3 * 8
        actual.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert not any(b"seqext" in archive.read(name) for name in archive.namelist())
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.get_weights(), expected.get_weights())
    assert_close(loaded(tokens), expected(tokens))


@pytest.mark.parametrize("return_sequences", [False, True])
@each_layer
def test_shape_inference_runs_one_step(name, return_sequences):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = make_layer(name, return_sequences=return_sequences, return_state=True)

        def call(self, x):
            return self.layer(x, mask=x[..., 0] > 0)

    model, x, shapes, step_counts = Model(), keras.Input((None, INPUT_SIZE)), [], []
    model(torch.ones(1, 2, INPUT_SIZE))
    for switch in (seqext.disable, seqext.enable):
        hook = mock.Mock(return_value=None)
        with switch(), model.layer.cell.register_forward_pre_hook(hook):
            shapes.append([(y.shape, y.dtype) for y in model.compute_output_spec(x)])
        step_counts.append(hook.call_count)
    assert shapes[0] == shapes[1]
    assert step_counts[0] > 100 and step_counts[1] <= 4


def test_stateless_call_uses_the_given_weights():
    layer, x = make_layer("LSTM"), torch.randn(2, SEQ_LEN, INPUT_SIZE)
    layer.build(x.shape)
    weights = [torch.randn(weight.shape) for weight in layer.trainable_variables]
    others = [variable.value for variable in layer.non_trainable_variables]
    expected = layer.stateless_call(weights, others, x)[0]
    with seqext.enable(), count_cpu_calls() as get_call_count:
        assert_close(layer.stateless_call(weights, others, x)[0], expected)
        assert get_call_count() == 1


@pytest.mark.filterwarnings("ignore")
def test_exported_graph_is_unchanged():
    layer, x, graphs = make_layer("GRU"), torch.randn(2, 2, INPUT_SIZE), []
    layer.build(x.shape)
    for switch in (contextlib.nullcontext, seqext.enable):
        with switch():
            graphs.append([node.target for node in torch.export.export(layer, (x,)).graph.nodes])
    assert graphs[0] == graphs[1]


@pytest.mark.filterwarnings("ignore")
def test_compiled_layer_matches_keras():
    layer, x = make_layer("GRU"), torch.randn(2, 2, INPUT_SIZE)
    expected = layer(x)
    torch.compiler.reset()
    with seqext.enable():
        assert_close(torch.compile(layer, backend="eager")(x), expected)


def test_convert_names_keras_layers():
    class DoublingCell(layers.SimpleRNNCell):
        def call(self, inputs, states):
            return super().call(2 * inputs, states)

    model = keras.Sequential(
        [
            keras.Input((SEQ_LEN, INPUT_SIZE)),
            layers.LSTM(UNITS, return_sequences=True, name="encoder"),
            layers.RNN(DoublingCell(UNITS), name="custom"),
        ]
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seqext.convert(model)
    encoder, custom = (str(warning.message) for warning in caught)
    assert "'encoder' as it is: it is a Keras LSTM; seqext.enable() reaches it" in encoder
    assert "'custom' as it is: its Keras cell DoublingCell" in custom and "unroll" in custom
    x = torch.randn(2, SEQ_LEN, INPUT_SIZE)
    expected = model(x)
    with seqext.enable(), count_cpu_calls() as get_call_count:
        assert_close(model(x), expected)
        assert get_call_count() == 1
