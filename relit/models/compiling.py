"""torch.compile for the parts of a network that treat every token alike."""

from collections.abc import Iterator

from torch import nn


def compile_layers(model: nn.Module) -> int:
    """Compile the feed-forward blocks and normalisations of each layer, and count them.

    Attention stays out: it follows each batch's lengths, and would be compiled again and again.
    Blocks of one class share their code, and the names of the weights do not change.
    """
    stacks = [stack for stack in model.modules() if isinstance(stack, nn.ModuleList)]
    blocks = dict.fromkeys(b for stack in stacks if _attends(stack) for b in _blocks(stack))
    for block in blocks:
        if block._compiled_call_impl is None:
            block.compile(dynamic=True)
    return len(blocks)


def _attends(module: nn.Module) -> bool:
    return any("Attention" in type(part).__name__ for part in module.modules())


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    if _attends(module) or isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from _blocks(child)
    # torch's own layers are one kernel each, with nothing to fuse.
    elif not type(module).__module__.startswith("torch.") and list(module.parameters()):
        yield module
