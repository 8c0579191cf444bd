"""Makes another framework's export restorable. `pipeline` puts the steps in order.

The exporter is given probes in place of the weights, whose values show where each element went.
Every constant that holds some is then replaced with nodes that compute it from variables, which
have the checkpoint's keys as their names. Nothing here imports PyTorch.
"""
