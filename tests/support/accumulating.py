"""Sees autograd's own additions into `.grad`."""

from torch.profiler import ProfilerActivity, profile


class Additions(profile):
    """Not a dispatch mode, since backward leaves all additions to autograd under one."""

    def __init__(self):
        super().__init__(activities=[ProfilerActivity.CPU], record_shapes=True)

    def _found(self):
        return [
            event
            for event in self.events()
            if event.name == "aten::add_" and "AccumulateGrad" in str(event.cpu_parent)
        ]

    @property
    def count(self):
        return len(self._found())

    @property
    def shapes(self):
        return {tuple(event.input_shapes[0]) for event in self._found()}
