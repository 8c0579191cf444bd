"""PyTorch's tensors that have no dense data of their own. Reading one would crash the process."""


def test_each_is_refused_wherever_a_tensor_is_taken(parsed, script):
    parsed("""(float[2] x, float[2] sum) => (float[2] y, float[2] next)
        <float[2] w = {1, 1}> { next = Add(sum, x) y = Mul(next, w) }""")
    program = """
    import torch, torch.distributed as dist
    from torch._subclasses import FakeTensorMode
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh, zeros = init_device_mesh("cpu", (1,)), np.zeros(2)
    model, publisher = sg.load("parsed.onnx"), sg.Publisher("out")
    session = sg.load("parsed.onnx", state={"sum": "next"}).session()
    calls = [
        lambda tensor: model.run({"x": tensor, "sum": zeros}),
        lambda tensor: session.set_state({"sum": tensor}),
        lambda tensor: model.restore({"w": tensor}),
        lambda tensor: publisher.publish({"w": tensor}, step=1),
        lambda tensor: sg.Trainer(model).step({"x": zeros, "sum": zeros}, tensor),
    ]
    spread = distribute_tensor(torch.arange(4.0), mesh, [Replicate()])
    whole = torch.arange(4.0)
    freed = [whole[2:], whole[1::2]]
    whole.untyped_storage().resize_(0)
    cases = [
        (distribute_tensor(torch.ones(2), mesh, [Shard(0)]), "full_tensor"),
        *((part, "full_tensor") for part in (spread[2:], spread[1::2], spread.double()[2:])),
        *((part, "no dense data") for part in freed),
        (FakeTensorMode().from_tensor(torch.ones(3))[1:], "no dense data"),
        (torch.ones(2).to_sparse(), "to_dense"),
        (torch.ones(3, device="meta")[1:], "meta"),
    ]
    for tensor, words in cases:
        for call in calls:
            np.testing.assert_raises_regex(sg.Error, words, call, tensor)
        np.testing.assert_raises(sg.InputError, session.run, zeros, out={"y": tensor})
    assert (model.version.sequence, session.state()) == (0, None)

    class Plain(torch.Tensor):
        pass

    for tensor in (spread[2:].full_tensor(), torch.arange(4.0).as_subclass(Plain)[2:]):
        model.restore({"w": tensor})
        assert model.weights()["w"].tolist() == [2, 3]
    """
    script(program, GLOO_SOCKET_IFNAME="lo")
