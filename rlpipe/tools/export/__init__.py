"""Export a trained policy, from raw observations to valid env actions, as an ONNX graph or a C file."""
