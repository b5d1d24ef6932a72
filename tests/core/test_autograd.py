import pytest
import torch
from support import SMALL, assert_identical, assert_same, each_case, loss, outcome, pair, python
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

import recurra
from recurra._tools.oracle.recurrence_cases import Case
from recurra._tools.oracle.results import leaves


def as_function(module, arguments):
    """The module as a function of flat tensors, and those tensors."""
    names, states = [name for name, _ in module.named_parameters()], len(leaves(arguments[1]))

    def function(x, *rest):
        if isinstance(arguments[0], PackedSequence):
            x = PackedSequence(x, *arguments[0][1:])
        state = rest[:2] if states == 2 else rest[0]
        weights = dict(zip(names, rest[states:], strict=True))
        return tuple(leaves(functional_call(module, weights, (x, state))))

    return function, (*leaves(arguments), *module.parameters())


@each_case()
def test_gradcheck(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    function, tensors = as_function(ours, arguments)
    if kernel.interpreted:  # one direction through all the tensors at once
        steps = [torch.randn_like(t) for t in tensors]

        def along(distance):
            return function(*(t + distance * s for t, s in zip(tensors, steps, strict=True)))

        zero = torch.zeros((), dtype=torch.float64, requires_grad=True)
        assert gradcheck(along, zero, fast_mode=True, check_undefined_grad=False)
    else:
        assert gradcheck(function, tensors)


@each_case([SMALL[1], SMALL[2], SMALL[4]])
def test_backward_twice_and_in_eval_mode(kernel, case):
    _, ours, arguments = pair(case, kernel.device)
    result = leaves(ours.eval()(*arguments))
    incoming = [torch.randn_like(part) for part in result]
    kept = [t.clone() for t in (*result, *incoming)]
    wanted = [*leaves(arguments), *ours.parameters()]
    first = torch.autograd.grad(result, wanted, incoming, retain_graph=True)
    assert_identical(torch.autograd.grad(result, wanted, incoming), first)
    assert_identical((result, incoming), kept)
    assert len({grad.data_ptr() for grad in first}) == len(first)


@pytest.mark.parametrize("used", range(3))
@each_case(SMALL[:2])
def test_only_one_result_is_used(kernel, case, used):
    stock, ours, arguments = pair(case, kernel.device)
    found = (
        outcome(m, arguments, lambda result: leaves(result)[used].sum()) for m in (ours, stock)
    )
    assert_same(*found)


@each_case([SMALL[0], SMALL[2], SMALL[5]])
def test_results_can_be_edited_in_place(kernel, case):
    stock, ours, arguments = pair(case, kernel.device)
    found = outcome(ours, arguments, lambda result: loss([t.relu_() for t in leaves(result)]))
    expected = outcome(stock, arguments, lambda result: loss([t.relu() for t in leaves(result)]))
    count = len(leaves(stock(*arguments)))
    assert_same(found[count:], expected[count:])


def test_editing_a_weight_before_backward_is_torchs_usual_error(kernel):
    _, ours, arguments = pair(SMALL[0], kernel.device)
    total = loss(ours(*arguments))
    with torch.no_grad():
        ours.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@each_case([Case("LSTM", steps=2, proj_size=3), Case("GRU", steps=2)])
def test_each_tensor_alone_may_want_a_gradient(kernel, case):
    stock, ours, arguments = pair(case, kernel.device)
    expected = outcome(stock, arguments)[len(leaves(stock(*arguments))) :]
    tensors = [*leaves(arguments), *ours.parameters()]
    for wanted, truth in zip(tensors, expected, strict=True):
        for tensor in tensors:
            tensor.requires_grad_(tensor is wanted)
        assert_same(outcome(ours, arguments)[-1], truth)


def test_nothing_is_saved_without_gradients(kernel):
    _, ours, (x, _) = pair(SMALL[0], kernel.device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        with torch.no_grad():
            ours(x)
        assert not ours.requires_grad_(False)(x.detach())[0].requires_grad
        assert not saved
        ours(x)
    assert saved


def test_a_backward_pass_stays_on_the_thread_that_forces_a_backend():
    """Autograd's thread for a CUDA device would recompute a checkpoint on the default backend."""
    with recurra.backend("reference"):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


def test_work_can_be_set_apart_after_the_main_thread_has_ended():
    script = """if True:
        import threading, torch
        from recurra._core.clean_thread import run_in_clean_thread
        def serve():
            threading.main_thread().join()
            print(run_in_clean_thread(lambda: 6 * 7, torch.device("cpu")))
        threading.Thread(target=serve).start()
    """
    assert python("-c", script).stdout == "42\n"


def test_checkpointing_with_dropout(kernel):
    _, ours, (x, h) = pair(SMALL[2], kernel.device)
    ours.dropout = 0.5
    found = []
    for call in (ours, lambda *arguments: checkpoint(ours, *arguments, use_reentrant=False)):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(loss(call(x, h)), [x, h, *ours.parameters()]))
    assert_identical(*found)


@each_case()
def test_double_backward_and_forward_mode_use_the_reference(case):
    function, tensors = as_function(*pair(case)[1:])
    assert gradcheck(
        function, tensors, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert gradgradcheck(function, tensors, fast_mode=True)


def test_a_gradient_penalty_through_a_loop_of_cells():
    """Each step's state depends on the weights that the step itself is given."""
    found = []
    stock, ours, (x, state) = pair(Case("LSTMCell"))
    for cell in (ours, stock):
        weights = list(cell.parameters())
        total = loss(cell(x, cell(x, (state[0], state[0]))))
        grads = torch.autograd.grad(total, [x, state[0], *weights], create_graph=True)
        found.append((grads, torch.autograd.grad(sum(g.square().sum() for g in grads), weights)))
    assert_same(*found)


@each_case([SMALL[0], SMALL[5]])
def test_torch_func_uses_the_reference(case):
    stock, ours, (x, _) = pair(case)
    many = torch.stack([x, 2 * x]).detach()
    expected = [outcome(stock, (one.clone().requires_grad_(), None)) for one in many]
    index = len(leaves(stock(x)))
    found = torch.vmap(torch.func.grad(lambda one: loss(ours(one))))(many)
    assert_same(found.unbind(), [one[index] for one in expected])


def test_backward_keeps_the_backend_of_its_forward():
    stock, ours, (x, _) = pair(SMALL[0])
    with recurra.backend("cpu"):
        total = loss(ours(x))
    with recurra.backend("cuda"):  # which cannot run anything
        found = torch.autograd.grad(total, x, retain_graph=True)
    assert_same(found, torch.autograd.grad(loss(stock(x)), x))
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(total, x, create_graph=True)
