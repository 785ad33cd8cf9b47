"""ONNX graphs written node by node, or by PyTorch, and run by ONNX Runtime."""

import numpy as np
import pytest
from foreign import X, assert_close, assuming, imported, noise, refused, run_onnx

from nnops import interop

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node
STEPS = X.swapaxes(0, 1)


def weights(name, gates, inputs, directions=1):
    shapes = {"W": (3 * gates, inputs), "R": (3 * gates, 3), "B": (6 * gates,)}
    return {
        role + name: noise(directions, *shape, seed=ord(name)) for role, shape in shapes.items()
    }


def rnn_node(op_type, x, name, *extra, **attributes):
    inputs = [x, f"W{name}", f"R{name}", f"B{name}", *extra]
    return node(op_type, inputs, [name], name, hidden_size=3, **attributes)


def model_of(nodes, constants, opset=17):
    value = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [value("x", onnx.TensorProto.FLOAT, ["steps", "batch", 4])],
        [value(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()],
    )
    return onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", opset)]
    )


def expected(model):
    """The last node's `[T, dirs, B, H]` as `[B, T, dirs*H]`."""
    (y,) = run_onnx(model, x=STEPS).values()
    return y.transpose(2, 0, 1, 3).reshape(3, 5, -1)


def two_layers(*between):
    nodes = [
        rnn_node("RNN", "x", "a", direction="bidirectional"),
        *between,
        rnn_node("RNN", between[-1].output[0], "b", direction="bidirectional"),
    ]
    constants = {"shape": [0, -1, 6], "half": np.float32(0.5), "0": [0], "4": [4]}
    return model_of(nodes, {**weights("a", 1, 4, 2), **weights("b", 1, 6, 2), **constants})


JOIN = node("Transpose", ["a"], ["t"], perm=[0, 2, 1, 3]), node("Reshape", ["t", "shape"], ["r"])


def test_layers_joined_as_cudnn_joins_them_are_one_stack():
    model = two_layers(*JOIN, node("Dropout", ["r"], ["d"]))
    assert_close(imported(model)(X), expected(model))
    assert interop.compare(imported(model), model, X, atol=1e-5)
    fixed = two_layers(
        JOIN[0],
        node("Constant", [], ["s"], value_ints=[5, 3, 6]),
        node("Reshape", ["t", "s"], ["r"]),
    )
    for axis, size in zip(
        fixed.graph.input[0].type.tensor_type.shape.dim, STEPS.shape, strict=True
    ):
        axis.dim_value = size
    assert_close(imported(fixed)(X), expected(model))


@pytest.mark.parametrize(
    "between",
    [
        (*JOIN, node("Relu", ["r"], ["d"])),
        (*JOIN, node("Mul", ["r", "half"], ["d"])),
        (*JOIN, node("Transpose", ["r"], ["d"], perm=[1, 0, 2])),
        (node("Transpose", ["a"], ["t"], perm=[0, 2, 3, 1]), JOIN[1]),
        (*JOIN, node("Slice", ["r", "0", "4"], ["d"])),
    ],
    ids=["relu", "scaled", "time and batch swapped", "directions interleaved", "truncated"],
)
def test_anything_else_between_layers_makes_two_rnns(between):
    refused("2 RNNs.*\n  'a'.*\n  'b'", two_layers(*between))


@pytest.mark.parametrize(
    ("cause", "op_type", "attributes"),
    [
        ("clip", "LSTM", {"clip": 3.0}),
        ("input_forget", "LSTM", {"input_forget": 1}),
        ("Hardsigmoid", "LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"]}),
        ("Sigmoid", "RNN", {"activations": ["Sigmoid"]}),
        ("linear_before_reset", "GRU", {}),
        ("direction=reverse", "RNN", {"direction": "reverse"}),
    ],
)
def test_attributes_that_cudnn_lacks_are_refused(cause, op_type, attributes):
    constants = weights("a", {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type], 4)
    refused(cause, model_of([rnn_node(op_type, "x", "a", **attributes)], constants))


def test_a_reverse_node_can_be_had_with_its_outputs_reversed():
    nodes = [rnn_node("RNN", "x", "a", direction="reverse", activations=["Relu"])]
    model = model_of(nodes, weights("a", 1, 4))
    assert_close(imported(model, go_backwards=True)(X)[:, ::-1], expected(model))


def test_a_reverse_node_on_a_reversed_input_is_not_run_backwards():
    flip = node("Slice", ["x", "start", "end", "axis", "start"], ["flipped"])
    nodes = [flip, rnn_node("RNN", "flipped", "a", direction="reverse")]
    model = model_of(nodes, {**weights("a", 1, 4), "start": [-1], "end": [-(2**62)], "axis": [0]})
    refused("reversed too", model, go_backwards=True)


def test_a_layer_written_as_a_loop_is_reported():
    body = onnx.helper.make_graph([node("MatMul", ["step", "U"], ["out"])], "body", [], [])
    scan = node("Scan", ["x"], ["below"], body=body, num_scan_inputs=1)
    constants = {**weights("a", 1, 4), "U": noise(4, 4)}
    assuming("Loop or Scan", model_of([scan, rnn_node("RNN", "below", "a")], constants))


def body_of(nodes, inputs=(), constants=None):
    value = onnx.helper.make_tensor_value_info
    stored = [onnx.numpy_helper.from_array(a, name) for name, a in (constants or {}).items()]
    outputs = [value(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)]
    inputs = [value(name, onnx.TensorProto.FLOAT, None) for name in inputs]
    return onnx.helper.make_graph(nodes, "body", inputs, outputs, stored)


def branching(condition):
    """A stack on the outer graph's weights, or one layer on the branch's own."""
    stack = two_layers(*JOIN).graph
    other = body_of([rnn_node("LSTM", "x", "c")], constants=weights("c", 4, 4))
    choice = node("If", ["flag"], ["y"], then_branch=body_of(stack.node), else_branch=other)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stack.initializer}
    return model_of([condition, choice], {**constants, "yes": True, "no": False})


def test_rnns_in_the_branches_of_an_if():
    undecided = branching(node("Not", ["no"], ["flag"]))
    refused("2 RNNs.*\n  'a' \\+ 'b'.*\n  'c'|2 RNNs.*\n  'c'.*\n  'a' \\+ 'b'", undecided)
    for flag, prefix in (("yes", ["a", "b"]), ("no", "c")):
        decided = branching(node("Identity", [flag], ["flag"]))
        for rnn in (imported(decided), imported(undecided, prefix=prefix)):
            assert_close(rnn(X), expected(decided))


def test_an_rnn_in_a_loop_is_taken_only_by_name():
    layer, constants = rnn_node("LSTM", "chunk", "a"), weights("a", 4, 4)
    scan = node("Scan", ["x"], ["y"], body=body_of([layer], ["chunk"]), num_scan_inputs=1)
    refused("inside a Scan.*prefix=", model_of([scan], constants))
    rnn = assuming("as the Scan around it", model_of([scan], constants), prefix="a")
    assert_close(rnn(X), expected(model_of([rnn_node("LSTM", "x", "a")], constants)))


def test_an_rnn_that_is_no_standard_node_is_named():
    body = body_of([node("MatMul", ["step", "U"], ["out"])], ["step"])
    loop = node("Loop", ["", "", "x"], ["y"], body=body)
    refused("a Loop of matrix products", model_of([loop], {"U": noise(4, 4)}))
    quantized = rnn_node("DynamicQuantizeLSTM", "x", "a", domain="com.microsoft")
    refused("com.microsoft.DynamicQuantizeLSTM", model_of([quantized], weights("a", 4, 4)))
    nodes = [node("DequantizeLinear", ["q", "scale"], ["Wa"]), rnn_node("LSTM", "x", "a")]
    refused("W .* a DequantizeLinear node", model_of(nodes, {"Ba": noise(1, 24)}))
    refused("'gain'", model_of([rnn_node("LSTM", "x", "a", gain=2.0)], weights("a", 4, 4)))


def test_an_rnn_in_a_function():
    names = ["x", "Wa", "Ra", "Ba"]
    model = model_of([node("Layer", names, ["y"], domain="own")], weights("a", 4, 4))
    layer = [rnn_node("LSTM", "x", "a")]
    function = onnx.helper.make_function("own", "Layer", names, ["a"], layer, model.opset_import)
    model.functions.append(function)
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    y = expected(model)
    assert_close(imported(model)(X), y)
    model.functions[0].opset_import[0].version = 14
    assert_close(imported(model)(X), y)


def test_peepholes_are_refused_unless_zero():
    nodes = [rnn_node("LSTM", "x", "a", "", "", "", "P")]
    refused("peephole", model_of(nodes, {**weights("a", 4, 4), "P": noise(1, 9)}))
    model = model_of(nodes, {**weights("a", 4, 4), "P": 0 * noise(1, 9)})
    assert_close(imported(model)(X), expected(model))


def test_a_stored_initial_state_is_kept():
    nodes = [node("Expand", ["c", "shape"], ["c0"]), rnn_node("LSTM", "x", "a", "", "h0", "c0")]
    constants = {**weights("a", 4, 4), "c": noise(1, 1, 3), "shape": [1, 3, 3]}
    model = model_of(nodes, {**constants, "h0": noise(1, 1, 3, seed=1).repeat(3, axis=1)})
    assert_close(imported(model)(X), expected(model))
    refused("shared by every row", model_of(nodes, {**constants, "h0": noise(1, 3, 3)}))


def test_a_computed_initial_state_is_reported():
    encoder = node("RNN", ["x", "Wa", "Ra"], ["", "h"], "encoder", hidden_size=3)
    model = model_of([encoder, rnn_node("RNN", "x", "a", "", "h")], weights("a", 1, 4))
    h0 = imported(model, prefix="encoder")(X)[:, -1]
    assert_close(assuming("pass h0", model, prefix="a")(X, h0=h0), expected(model))


def test_a_batch_major_stack():
    nodes = [
        rnn_node("GRU", "x", "a", linear_before_reset=1, layout=1),
        node("Squeeze", ["a", "axis"], ["s"]),
        rnn_node("GRU", "s", "b", linear_before_reset=1, layout=1),
    ]
    constants = {**weights("a", 3, 4), **weights("b", 3, 3)}
    rnn = imported(model_of(nodes, {**constants, "axis": [2]}))
    # ONNX Runtime has no layout=1, so it runs the same layers time-major.
    twin = [rnn_node("GRU", x, name, linear_before_reset=1) for x, name in ("xa", "sb")]
    twin = model_of([twin[0], nodes[1], twin[1]], {**constants, "axis": [1]})
    assert_close(rnn(X), expected(twin))


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    model = model_of([rnn_node("LSTM", "x", "a")], weights("a", 4, 4))
    y = expected(model)
    onnx.save(model, tmp_path / "model", save_as_external_data=True, location="w", size_threshold=0)
    assert_close(imported(tmp_path / "model")(X), y)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../w"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model").write_bytes(model.SerializeToString())
    refused("outside", tmp_path / "inner" / "model")


def test_a_huge_computed_weight_is_not_allocated():
    nodes = [node("Expand", ["one", "shape"], ["Wa"]), rnn_node("RNN", "x", "a")]
    constants = {"Ra": noise(1, 3, 3), "Ba": noise(1, 6), "one": noise(1), "shape": [1, 3, 10**12]}
    refused("declares a size", model_of(nodes, constants))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [9, 17])
def test_pytorch_weights_behind_slices_and_concatenations(opset, tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.LSTM(4, 3, num_layers=2, batch_first=True, bidirectional=opset > 9)
    options = {"do_constant_folding": False, "opset_version": opset, "dynamo": False}
    torch.onnx.export(module, (torch.as_tensor(X),), tmp_path / "model.onnx", **options)
    assert_close(imported(tmp_path / "model.onnx")(X), module(torch.as_tensor(X))[0].detach())
