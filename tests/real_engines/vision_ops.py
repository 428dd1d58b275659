"""Lets PyPI's torchvision, which both engines import and neither uses here, be imported beside a CPU build of torch."""

import importlib.abc
import sys


class _BeforeTorchvision(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        if name == "torchvision._meta_registrations":
            import torch

            self.ops = torch.library.Library("torchvision", "FRAGMENT")
            for op in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, op):
                    self.ops.define(f"{op}(Tensor boxes, Tensor scores, float threshold) -> Tensor")


sys.meta_path.insert(0, _BeforeTorchvision())
