"""A stand-in for two H100s, on which recurra's GPU paths run without a GPU. See docs/standin.md."""

import importlib

MODES = ("execute", "launch", "bare")
_installed = False


class Unsupported(BaseException):
    """Something needs a real card. It is no Exception, so that no fallback can hide it."""


def install(mode="execute", ptxas=False):
    """For the rest of the process. Call it before Triton first looks for a driver.

    Args:
        mode: "execute" runs each launch's PTX; "launch" checks and logs launches, but runs nothing;
            "bare" is only a driver that does nothing, with no tensors on its devices.
        ptxas: whether to assemble the PTX too. The stand-in never reads the result.

    Returns:
        The `Card`, which has the record of what happens; None if the mode is "bare".
    """
    global _installed
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}; got {mode!r}")
    if _installed:
        raise RuntimeError("the stand-in is already installed")
    _installed = True

    # Not at the top, because importing the package must not replace a real driver.
    from . import compiler, driver, torch_cuda

    if mode != "bare":
        importlib.import_module("torch._dynamo")  # it makes tables from the real torch.cuda
    compiler.install(ptxas)
    torch_cuda.install_devices()
    if mode == "bare":
        return None

    from . import card, dlpack, patches, tensors

    own = card.Card(executes=mode == "execute")
    driver.on_launch(own.on_launch)
    compiler.report_to(own)
    torch_cuda.install_the_rest()
    dlpack.install()
    patches.install()
    tensors.install()
    return own
