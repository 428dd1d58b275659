"""Runs before anything imports Triton, which reads this then. Its kernels still run only where a test asks for them."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
