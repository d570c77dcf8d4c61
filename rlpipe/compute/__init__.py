"""How tensors are computed: the device, threads, capture, optimisers and the update step."""
