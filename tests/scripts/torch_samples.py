"""Runs the samples and error cases in torch's wheel. Importing them changes global state.

They run on recurra's classes or, with the argument "enable", on torch's under the switch.
"""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

import recurra
from recurra._tools.oracle.results import leaves

switched = recurra.enable if sys.argv[1:] == ["enable"] else nullcontext
infos = [info for info in module_db if info.module_cls.__module__ == "torch.nn.modules.rnn"]
for info in infos:
    ours = getattr(recurra.nn if switched is nullcontext else torch.nn, info.module_cls.__name__)
    for training in (False, True):
        options = {"device": "cpu", "dtype": torch.float64, "training": training}
        samples = info.module_inputs_func(info, requires_grad=training, **options)
        assert samples
        for sample in samples:
            made, given, found = sample.constructor_input, sample.forward_input, []
            for kind, around in ((info.module_cls, nullcontext), (ours, switched)):
                torch.manual_seed(0)
                module = kind(*made.args, **made.kwargs).double().train(training)
                with around() as on, recurra.backend("cpu"), torch.set_grad_enabled(training):
                    result = leaves(module(*given.args, **given.kwargs))
                assert on is None or "cpu kernel" in on.report() or not result[0].numel()
                if training:
                    total = sum(part.square().sum() for part in result)
                    result += torch.autograd.grad(total, list(module.parameters()))
                found.append(result)
            torch.testing.assert_close(*found)

        options["dtype"] = torch.float32
        for error in info.module_error_inputs_func(info, requires_grad=training, **options):
            made = error.module_error_input.constructor_input
            given = error.module_error_input.forward_input
            raises = pytest.raises(error.error_type, match=error.error_regex)
            if error.error_on == ModuleErrorEnum.CONSTRUCTION_ERROR:
                with raises:
                    ours(*made.args, **made.kwargs)
            else:
                module = ours(*made.args, **made.kwargs)
                with switched(), torch.set_grad_enabled(training), raises:
                    module(*given.args, **given.kwargs)
print(len(infos), "modules")
