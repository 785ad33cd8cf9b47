from nnops.interop.onnx.rnn import NODES as NODES
