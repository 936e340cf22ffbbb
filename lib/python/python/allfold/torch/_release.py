"""What depends on PyTorch's release."""

import torch

SUBCLASSES_BACKEND: bool = torch.__version__ >= "2.16.0.dev"
"""Whether we subclass c10d's ``Backend``, so that calls pass through the dispatcher.

2.15 has the class, but does not ask Python's ``Work`` whether it has ended or who the sender was.
"""
