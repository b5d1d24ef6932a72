"""torch.func, double backward, autocast, checkpointing, the profiler and distributed training."""

from functools import partial

import pytest
import torch
from support import TESTS, assert_identical, assert_same, python
from torch import func
from torch.utils import checkpoint
from zoo import DROP_INS, MODELS, Model, each_model, inputs, total, trained

import recurra

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@each_model()
def test_grad_jacrev_and_jvp_agree_with_the_kernels(name):
    model, (x, lengths) = Model(name), inputs(2, 3)
    weights = dict(model.named_parameters())
    grads = func.grad(lambda x, w: total(func.functional_call(model, w, (x, lengths))), (0, 1))
    d_x, d_weights = grads(x, weights)
    assert_same([d_x, *d_weights.values()], trained(model, x, lengths)[-1 - len(weights) :])

    def first(x):
        return model(x, lengths)[0]

    jacobian, tangent = torch.autograd.functional.jacobian(first, x), torch.randn_like(x)
    assert_same(func.jacrev(first)(x), jacobian)
    assert_same(func.jvp(first, (x,), (tangent,))[1], jacobian.flatten(-3) @ tangent.flatten())


@each_model()
def test_per_sample_gradients(name):
    model, (x, lengths) = Model(name), inputs()
    lengths += lengths == 0  # a norm over no token has no scale
    weights = dict(model.named_parameters())

    def loss(weights, x, length):
        return total(func.functional_call(model, weights, (x[None], length[None])))

    found = func.vmap(func.grad(loss), (None, 0, 0))(weights, x, lengths)
    for b in range(len(x)):
        expected = trained(model, x[b, None], lengths[b, None])[-len(weights) :]
        assert_same([grad[b] for grad in found.values()], expected)


@each_model()
def test_vmap_over_an_ensemble(name):
    models, arguments = [Model(name), Model(name)], inputs()
    weights = func.stack_module_state(models)[0]
    found = func.vmap(lambda w: func.functional_call(models[0], w, arguments))(weights)
    for i, model in enumerate(models):
        assert_same([part[i] for part in found], model(*arguments))


@each_model()
def test_a_gradient_penalty(name):
    model, (x, lengths) = Model(name), inputs()
    x.requires_grad_()

    def penalised(model):
        (grad,) = torch.autograd.grad(total(model(x, lengths)), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *model.parameters()])

    found = penalised(model)
    with recurra.backend("reference"):
        assert_same(found, penalised(recurra.revert(model) if name in DROP_INS else model))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_model()
def test_autocast_keeps_the_dtype_that_was_chosen(name, dtype, device):
    model, arguments = Model(name, dtype=torch.float32), inputs(3, 5, torch.float32, device)
    with torch.autocast(device, dtype):
        found = trained(model.to(device), *arguments)
    # A mix has its layers' dtype, and a cell on a CPU keeps a float32 state that it is given.
    stays = name in ("transparent", "scalar-mix", "recurrent-gru")
    stays = stays or (name, device) == ("GRUCell", "cpu")
    assert found[0].dtype == (torch.float32 if stays else dtype)
    assert found[-1].dtype == torch.float32 and all(part.isfinite().all() for part in found)
    torch.testing.assert_close(found[0].float(), model(*arguments)[0], atol=0.1, rtol=0)


def keep_the_kernels_results(context, op, *arguments, **named):
    return op.namespace == "recurra"


@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": partial(
                checkpoint.create_selective_checkpoint_contexts, keep_the_kernels_results
            ),
        },
    ],
    ids=["reentrant", "hooks", "selective"],
)
def test_checkpointing_repeats_every_mask(how):
    model, (x, lengths) = Model(*MODELS).train(), inputs()
    for part in model.parts:
        for name in ("dropout", "zoneout", "recurrent_dropout")[: 3 - ("Cell" in str(type(part)))]:
            if hasattr(part, name):
                setattr(part, name, 0.3)

    def gradients(run):
        torch.manual_seed(1)
        model.zero_grad()
        total(run(own := x.clone().requires_grad_(), lengths)).backward()
        return [own.grad, *(weight.grad for weight in model.parameters())]

    assert_same(gradients(partial(checkpoint.checkpoint, model, **how)), gradients(model))


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("gru-lengths", "recurrent_layer"),
        ("LSTMCell", "recurrent_layer"),
        ("window", "attention"),
        ("scalar-mix", "layer_mix"),
        ("decoder", "attention_decoder"),
    ],
)
def test_the_profiler_names_the_ops(name, op):
    model, arguments = Model(name), inputs()

    def profiled(run):
        with torch.profiler.profile(record_shapes=True) as profile:
            run(*arguments)
        events = [event for event in profile.events() if event.name.startswith("recurra::")]
        assert all(event.input_shapes[0] for event in events)
        return {event.name.removeprefix("recurra::") for event in events}

    assert profiled(torch.no_grad()(model)) == {op}
    assert profiled(partial(trained, model)) == {op, f"{op}_backward"}


@each_model(DROP_INS)
def test_checkpoints_move_both_ways(name, tmp_path):
    ours, stock, arguments = Model(name), recurra.revert(Model(name)), inputs()
    for source, target in [(ours, stock), (stock, ours)]:
        optimiser = torch.optim.Adam(source.parameters())
        total(source(*arguments)).backward()
        optimiser.step()
        torch.save([source.state_dict(), optimiser.state_dict()], tmp_path / "saved.pt")
        weights, moments = torch.load(tmp_path / "saved.pt")
        target.load_state_dict(weights)
        torch.optim.Adam(target.parameters()).load_state_dict(moments)
        assert_identical(list(target.parameters()), list(source.parameters()))
        assert_same(target(*arguments), source(*arguments))


def test_ddp_and_fsdp2_give_the_gradients_of_one_process(tmp_path):
    run = python(TESTS / "scripts" / "two_processes.py", tmp_path / "meeting", OMP_NUM_THREADS="1")
    assert sorted(run.stdout.split()) == ["ddp", "ddp", "fsdp2", "fsdp2"]
